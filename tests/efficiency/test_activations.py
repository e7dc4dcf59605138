"""The activations that the plan counts, held against what PyTorch's allocator hands out in a real call."""

from itertools import accumulate

import pytest
from support import lettered, sizes
from torch.profiler import profile

from steadybench.compose.composer import Composer
from steadybench.engines.pytorch import activations
from steadybench.studies.plan import Machine

SHAPES = "scenario.input_shapes."
LONG = ("model=llama_tiny", "model.max_position_embeddings=131072", "scenario.new_tokens=2")
BATCH = (f"{SHAPES}batch_size=4", f"{SHAPES}sequence_length=512")


def allocated(call):
    with profile(profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["backend.attn_implementation=eager"],
        ["scenario.method=forward"],
        [f"{SHAPES}padding=0.3"],
        ["scenario.generate_kwargs.num_beams=2"],
        ["scenario.generate_kwargs.use_cache=false"],
    ],
    ids=" ".join,
)
def test_a_call_holds_what_the_plan_counts(live, monkeypatch, overrides):
    monkeypatch.setattr(activations, "_LARGEST_IN_HEAP", 0)  # the tensors alone, without the heap's holes
    estimate = sizes.estimate(*LONG, *BATCH, *overrides)
    real = allocated(live(*LONG, *BATCH, *overrides).call)
    assert estimate.cache + estimate.activations == pytest.approx(real, rel=0.2)


def test_experts_are_not_counted_for_each_token(live, saved, monkeypatch):
    monkeypatch.setattr(activations, "_LARGEST_IN_HEAP", 0)
    words = (saved("mixtral", num_local_experts=4), f"{SHAPES}batch_size=8", "scenario.new_tokens=2")
    estimate = sizes.estimate(*words)
    assert estimate.cache + estimate.activations == pytest.approx(allocated(live(*words).call), rel=0.3)


def test_a_long_prompt_fits_with_fused_attention_and_not_with_eager():
    def verdict(attention):
        words = [*LONG, f"{SHAPES}sequence_length=32768", f"backend.attn_implementation={attention}"]
        return Machine().fit(Composer().experiment([*words, "launcher.memory_limit=1GiB"]), sizes.estimate(*words))

    assert (verdict("sdpa").verdict, verdict("eager").verdict) == ("yes", "no")


def test_the_longest_batch_of_an_inputs_file_is_sized(live, tmp_path):
    llama = lettered.with_tokenizer(tmp_path / "llama", "abc ")
    (tmp_path / "rows.txt").write_text("a b\nc\n" + "a b c " * 6 + "\nb\n")
    words = (f"backend.model={llama}", f"{SHAPES}batch_size=2", "scenario.new_tokens=2")
    own = (*words, f"scenario.inputs={tmp_path}/rows.txt")
    length = live(*own).engine.workload.about["lengths"]["max"]
    estimate, alike = sizes.estimate(*own), sizes.estimate(*words, f"{SHAPES}sequence_length={length}")
    assert estimate.cache == alike.cache and estimate.activations == pytest.approx(alike.activations, rel=0.1)
    assert estimate.batches >= 2 * 2 * length * 8 and not alike.batches  # ids and a mask, for two rows at the least


def test_a_draft_model_is_counted(llama):
    words = (f"backend.model={llama}", "scenario.new_tokens=2")
    alone, both = sizes.estimate(*words), sizes.estimate(*words, f"backend.draft_model={llama}")
    assert (both.weights, both.cache) == (2 * alone.weights, 2 * alone.cache)


def test_a_checkpoint_that_is_converted_peaks_while_it_loads(llama):
    estimate = sizes.estimate(f"backend.model={llama}", "backend.torch_dtype=bfloat16", f"{SHAPES}sequence_length=2")
    assert estimate.peak - 20 * 2**20 == pytest.approx(3 * estimate.weights, rel=0.01)
    assert "mapped file" in estimate.caveats[0]
