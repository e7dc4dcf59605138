import pytest

from steadybench.core.errors import Unsupported
from steadybench.hf.data.cells import Labels

NAMED, UNNAMED, STARS = ["NEGATIVE", "POSITIVE"], ["LABEL_0", "LABEL_1"], ["1", "2", "3"]
IMAGENET = ["tabby, tabby cat", "crane", "tiger cat", "crane"]


def match(model, values, own=None, label_map=None):
    return list(map(Labels(model, own, label_map or {}, "scenario.dataset.").match, values))


@pytest.mark.parametrize(
    ("model", "values", "keys", "expected"),
    [
        (NAMED, ["positive", " Negative "], {}, [1, 0]),
        (NAMED, [1, "0", 1.0, "1.0"], {}, [1, 0, 1, 1]),
        (NAMED, [0, 1], {"own": ["positive", "negative"]}, [1, 0]),
        (UNNAMED, [0, 1], {"own": ["neg", "pos"]}, [0, 1]),
        (NAMED, [0, 1], {"own": ["pos", "neg"], "label_map": {"NEG": "negative", "pos": 1}}, [1, 0]),
        (NAMED, [-1, 1, True], {"label_map": {"-1": 0, "true": 0}}, [0, 1, 0]),
        (STARS, [1, 2, 3], {"label_map": {"1": "1", "2": 1}}, [0, 1, 2]),
        (IMAGENET, ["Tabby_Cat", "tiger-cat"], {}, [0, 2]),
    ],
)
def test_labels_match_by_name_or_number(model, values, keys, expected):
    assert match(model, values, **keys) == expected


@pytest.mark.parametrize(
    ("model", "value", "own", "cause"),
    [
        (NAMED, "neutral", None, "does not have"),
        (NAMED, 0, ["pos", "neg"], "'pos', which the model does not have"),
        (UNNAMED, "pos", None, "does not have"),
        (UNNAMED, 0, ["a", "b", "c"], "does not have"),
        (NAMED, 2, None, "0 to 1"),
        (NAMED, -1, ["negative", "positive"], "split without labels"),
        (STARS, 1, None, "number 1 or the one so named"),
        (IMAGENET, "crane", None, "labels 1 and 3"),
    ],
)
def test_a_doubtful_label_is_refused_with_the_way_out(model, value, own, cause):
    with pytest.raises(ValueError, match=rf"{cause}.*scenario\.dataset\.label_map"):
        match(model, [value], own)


@pytest.mark.parametrize("target", ["neutral", 2])
def test_a_map_must_lead_to_the_models_labels(target):
    with pytest.raises(Unsupported, match="not one label of the model"):
        match(NAMED, [], label_map={"a": target})
