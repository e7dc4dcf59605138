"""The heading of one result names what ran, with whichever keys its engine gave."""

import pytest
from support import records

from steadybench.views import point

BARE = {"world_size": 1, "method": "forward", "input_shapes": {"batch_size": 1}}
PROCESSOR = records.ENVIRONMENT["cpu"]["model"]


@pytest.fixture
def heading(tmp_path):
    def lines(effective, **config):
        result = records.save(tmp_path, [records.trial(records.rank([0.1, 0.1], effective=BARE | effective))])
        result.config |= config
        return [line.text for line in point.describe(result)[:3]]

    return lines


def test_a_callable_has_no_size_device_or_dtype(heading):
    model = {"name": "custom", "factory": "sort.py:build", "kwargs": {"n": 10, "order": "up"}}
    found = heading({"backend": "python"}, model=model, backend={"name": "python"})
    assert found == ["sort.py:build(n=10, order='up')", "forward · batch 1", f"python · {PROCESSOR}"]


def test_another_packages_engine_is_named_with_what_it_tells(heading):
    effective = {"task": "fill-mask", "device": "npu:0", "quantization": "q4", "seconds": 1}
    found = heading(effective, backend={"name": "mine"})
    assert found == ["some/model", "fill-mask, forward · batch 1", "mine · npu:0 · q4"]


def test_whatever_changes_the_work_is_shown(heading):
    decoding = {"prompt_lookup_num_tokens": 3, "bad_words_ids": [[1]], "cache_implementation": "static"}
    quantized = {"quantization": "nf4", "quantized_modules": 8, "quantized_share": 0.07, "compute_dtype": "bfloat16"}
    effective = {"cache": "static", "decoding": decoding, "dtype": "float16", "kernels": ["a/b@c"], **quantized}
    _, work, setup = heading(effective)
    assert work.endswith("static cache · prompt lookup of 3 · bad_words_ids")
    assert setup.endswith("float16 · nf4 in 8 layers (7% of the weights), computed in bfloat16 · 1 hub kernel")
