"""Which columns hold a task's inputs and labels."""

from steadybench.config.dataset import DatasetConfig
from steadybench.hf.data.table import Table

_TEXT = ("text", "sentence", "review", "content", "tweet")
_PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("text1", "text2"), ("text", "text_pair")),
)
_INPUTS = {
    "token-classification": ("tokens", "words"),
    "question-answering": ("question",),
    "image-classification": ("image", "img", "file_name"),
}
_LABELS = {
    "classes": ("label", "labels", "class", "category", "sentiment", "target"),
    "values": ("label", "score", "target"),
    "entities": ("ner_tags", "tags", "labels"),
    "answers": ("answers", "answer"),
}


def expected(dataset: DatasetConfig) -> set[str]:
    """The names by which a header can be told from a title above it."""
    named = [dataset.data_keys.primary, dataset.data_keys.secondary, *(dataset.ref_keys or ())]
    usual = [name for names in (_TEXT, *_PAIRS, *_INPUTS.values(), *_LABELS.values()) for name in names]
    return {*filter(None, named), *usual, "context"}


def inputs(table: Table, dataset: DatasetConfig, task: str) -> list[str]:
    """One column, or two for a pair of texts and for a question with its context."""
    keys = dataset.data_keys
    primary, secondary = keys.primary, keys.secondary
    if task == "text-classification" and not (primary or secondary):
        primary, secondary = next((pair for pair in _PAIRS if all(map(table.find, pair))), (None, None))
    found = [table.column("data_keys.primary", primary, _INPUTS.get(task, _TEXT))]
    if task == "question-answering" or (secondary and task == "text-classification"):
        found.append(table.column("data_keys.secondary", secondary, ("context",)))
    return found


def labels(table: Table, dataset: DatasetConfig, kind: str) -> str:
    return table.column("ref_keys", dataset.ref_keys[0] if dataset.ref_keys else None, _LABELS[kind])
