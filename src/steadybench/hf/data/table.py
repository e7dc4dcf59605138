"""Rows of data that know where they came from, so that a message can name the line, and the columns of each task."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import Unsupported, suggest

T = TypeVar("T")

_TEXT = ("text", "sentence", "review", "content", "tweet")
PAIRS = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2")),
    *(("question", "sentence"), ("text1", "text2"), ("text", "text_pair")),
)
# What the columns of a workload may be called besides.
PROMPTS = (
    *(*_TEXT, "prompt", "query", "question", "instruction", "input", "document", "passage", "message", "body"),
    *("texts", "sentences", "prompts", "queries", "questions", "inputs", "documents"),
)
CHATS = ("messages", "conversations", "conversation")
MEDIA = {"image": ("image", "img", "file_name", "file", "path"), "audio": ("audio", "file_name", "file", "path")}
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


def known_columns(dataset: DatasetConfig) -> set[str]:
    """The names by which a header can be told from a title above it."""
    named = [dataset.data_keys.primary, dataset.data_keys.secondary, *(dataset.ref_keys or ())]
    usual = [name for names in (_TEXT, *PAIRS, *_INPUTS.values(), *_LABELS.values()) for name in names]
    return {*filter(None, named), *usual, "context", *PROMPTS, *CHATS, *MEDIA["audio"]}


def sampled(rows: Iterable[T], most: int | None) -> tuple[list[T], int]:
    """At most `most` of the rows, in their order, and how many there were. Their count alone decides which."""
    draw = random.Random(0).random
    kept: list[tuple[int, T]] = []
    index = -1
    for index, row in enumerate(rows):
        if most is None or index < most:
            kept.append((index, row))
        elif (place := int(draw() * (index + 1))) < most:
            kept[place] = (index, row)
    return [row for _, row in sorted(kept, key=lambda numbered: numbered[0])], index + 1


def plain(name: object) -> str:
    """A name without the differences that people do not mean: letter case, and spaces for dashes or underscores."""
    return " ".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:59]}…"


@dataclass
class Part:
    """One file, or one split of the `datasets` library."""

    name: str
    columns: Mapping[str, Sequence[Any]]
    size: int
    lines: Sequence[int] | None = None  # where each row starts in its file
    classes: dict[str, list[str]] = field(default_factory=dict)  # by column: the names behind numbered labels
    skipped: list[str] = field(default_factory=list)  # what the file holds besides rows, in words
    unit: str = "line"  # of `lines`
    left_out: int = 0  # rows that a sample did not take

    @classmethod
    def of(cls, name: object, rows: Sequence[Mapping[str, Any]], lines: Sequence[int] | None = None) -> Self:
        names = dict.fromkeys(key for row in rows for key in row)
        return cls(str(name), {key: [row.get(key) for row in rows] for key in names}, len(rows), lines)


@dataclass
class Table:
    """The chosen rows of a split."""

    dataset: DatasetConfig
    split: str
    parts: list[Part]
    rows: list[tuple[Part, int]]

    def __post_init__(self) -> None:
        self.name, self.prefix = str(self.dataset.path), self.dataset.prefix
        self.columns = list(dict.fromkeys(name for part in self.parts for name in part.columns))

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> str | None:
        alike = [column for column in self.columns if plain(column) == plain(name)]
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def column(self, key: str, asked: str | None, usual: Sequence[str]) -> str:
        """The column that the config's `key` names, or the only one with a usual name."""
        found = [column for name in ([asked] if asked else usual) if (column := self.find(name))]
        if len(found) == 1:
            return found[0]
        if asked:
            problem = f"{self.prefix}{key} names the column {asked}, which {self.name} does not have."
        elif found:
            problem = f"{self.name} has the columns {' and '.join(found)}. Choose one with {self.prefix}{key}."
        else:
            problem = f"{self.name} has no column named {' or '.join(usual[:2])}. Set {self.prefix}{key}."
        raise Unsupported(f"{problem} {suggest(asked or '', self.columns, 'columns')}")

    def inputs(self, task: str) -> list[str]:
        """One column, or two for a pair of texts and for a question with its context."""
        primary, secondary = self.dataset.data_keys.primary, self.dataset.data_keys.secondary
        if task == "text-classification" and not (primary or secondary):
            primary, secondary = next((pair for pair in PAIRS if all(map(self.find, pair))), (None, None))
        found = [self.column("data_keys.primary", primary, _INPUTS.get(task, _TEXT))]
        if task == "question-answering" or (secondary and task == "text-classification"):
            found.append(self.column("data_keys.secondary", secondary, ("context",)))
        return found

    def labels(self, kind: str) -> str:
        return self.column("ref_keys", next(iter(self.dataset.ref_keys or ()), None), _LABELS[kind])

    def classes(self, column: str) -> list[str] | None:
        return self.parts[0].classes.get(column)

    def place(self, index: int) -> str:
        part, row = self.rows[index]
        return f"{part.name}, {f'{part.unit} {part.lines[row]}' if part.lines else f'row {row + 1}'}"

    def cell(self, index: int, column: str, parse: Callable[[Any], T]) -> T:
        """`parse` raises ValueError with the end of a sentence that starts with the column's name."""
        part, row = self.rows[index]
        try:
            return parse(part.columns[column][row] if column in part.columns else None)
        except ValueError as error:
            raise Unsupported(f"{self.place(index)}: the column {column} {error}") from None

    def cells(self, column: str, parse: Callable[[Any], T]) -> Iterator[T]:
        return (self.cell(index, column, parse) for index in range(len(self)))
