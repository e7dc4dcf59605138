"""A tiny model for each run file of examples/tradeoff, with a tokenizer and labels that fit its data."""

import string
from pathlib import Path

import torch
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples" / "tradeoff"
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_TAGS = ["O", *(f"{edge}-{kind}" for kind in ("PER", "ORG", "LOC", "MISC") for edge in "BI")]
_HEADS = {
    "text_classification": ("BertForSequenceClassification", ["negative", "positive"]),
    "token_classification": ("BertForTokenClassification", _TAGS),
    "question_answering": ("BertForQuestionAnswering", ["start", "end"]),
}


def save(example, folder, labels=None):
    """The weights are large enough that the answers differ from example to example."""
    torch.manual_seed(0)
    if example == "image_classification":
        config = transformers.ViTConfig(**_SIZES, image_size=32, patch_size=8, num_labels=1000)
        transformers.ViTForImageClassification(config).save_pretrained(folder)
        Path(folder, "preprocessor_config.json").write_text(
            '{"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}'
        )
        return Path(folder)
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters, *(f"##{c}" for c in letters)]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    name, own_labels = _HEADS[example]
    id2label = dict(enumerate(labels or own_labels))
    config = transformers.BertConfig(**_SIZES, vocab_size=len(words), id2label=id2label, initializer_range=0.5)
    getattr(transformers, name)(config).save_pretrained(folder)
    return Path(folder)
