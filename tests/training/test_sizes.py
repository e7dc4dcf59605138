"""What a step holds and computes, against formulas; and the plan against both."""

import pytest
import transformers
from support import models, sizes, trainees, zoo
from support.trials import own, train

from steadybench.engines.pytorch import probe

SHAPES = "scenario.input_shapes={batch_size:2,sequence_length:32}"
LORA = "backend.peft_type=lora"
QLORA = (LORA, "quantization=bnb_nf4", "quantization.bnb_4bit_compute_dtype=float32")
CHECKPOINTING = "scenario.gradient_checkpointing=true"
PARTS = ("weights", "gradients", "optimizer", "activations")


def measured(*overrides):
    result = train("scenario={memory:true,efficiency:true,iterations:1,warmup_runs:0}", *overrides)
    result.flops = result.rank["work"]["phases"]["train"]["flops"]
    vars(result).update({part: result.value(f"memory.{part}") for part in PARTS})
    return result


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    """A model that fits in the processor's cache has no share of its limits."""
    monkeypatch.setattr(probe, "cache_bytes", lambda device: 2**40)


@pytest.fixture
def of_llama(llama):
    return lambda *overrides: measured(f"backend.model={llama}", SHAPES, *overrides)


def test_adamw_holds_the_weights_once_as_gradients_and_twice_as_state(of_llama):
    full = of_llama()
    assert full.gradients == 4 * full.effective["parameters"] == pytest.approx(full.weights, rel=0.001)
    assert full.optimizer == pytest.approx(2 * full.weights, rel=0.001)
    assert of_llama("scenario.optimizer=sgd").optimizer == 0
    assert 0.5 < of_llama("scenario.optimizer=adamw_8bit").optimizer / full.weights < 0.55


def test_adapters_hold_only_their_own(of_llama):
    lora, adapters = of_llama(LORA), 4 * (2 * 2 * 2 * 8 * 64)
    assert lora.gradients == adapters and lora.optimizer == pytest.approx(2 * adapters, rel=0.01)


def test_the_activations_of_the_users_module_are_exact():
    """Each block keeps its input and its tanh, or under checkpointing its input alone. The loss keeps the output."""
    rows = 4 * 8 * 32
    assert measured(*own(trainees.blocks)).activations == (2 * 3 + 1) * rows
    again = measured(*own(trainees.blocks), CHECKPOINTING, "scenario.gradient_accumulation_steps=2")
    assert again.activations == (3 + 1) * rows and again.effective["checkpointed_modules"] == 3
    assert again.flops == 2 * (3 * 6 - 1) * 2 * 8 * 32 * 32  # the first layer's input needs no gradient


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.slow
def test_checkpointing_lowers_the_activations_and_adds_no_counted_work(of_llama, attention):
    plain, again = (of_llama(f"backend.attn_implementation={attention}", *keys) for keys in ([], [CHECKPOINTING]))
    assert again.activations < plain.activations / 3 and again.effective["checkpointed_modules"] == 2
    assert again.flops == plain.flops == pytest.approx(3 * sizes.llama_flops(plain.engine.base.config, 2, 32, 32), 1e-3)
    assert plain.value("efficiency.flops") == pytest.approx(plain.flops / plain.value("train.latency"))


def test_frozen_weights_take_no_work_for_gradients_even_in_4_bits(of_llama):
    lora, qlora = of_llama(LORA, CHECKPOINTING), of_llama(*QLORA, CHECKPOINTING)
    assert qlora.flops == lora.flops and 2 < lora.flops / sizes.llama_flops(lora.engine.base.config, 2, 32, 32) < 2.4


@pytest.mark.slow
def test_experts_count_as_far_as_they_are_used(tmp_path):
    config = transformers.MixtralConfig(
        **models.SIZES, num_key_value_heads=4, num_local_experts=4, num_experts_per_tok=1
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    flops = measured(f"backend.model={tmp_path}", SHAPES).flops
    assert flops == pytest.approx(3 * sizes.llama_flops(config, 2, 32, 32), rel=0.01)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        (LORA,),
        (*QLORA, CHECKPOINTING),
        ("scenario.optimizer=adamw_8bit", "backend.attn_implementation=eager", "scenario.input_shapes.padding=0.2"),
        ("scenario.optimizer=adafactor", "backend.autocast_enabled=true"),
    ],
    ids=lambda overrides: " ".join(overrides[:2]),
)
def test_the_plan_knows_each_part(llama, of_llama, overrides):
    result, plan = (
        of_llama(*overrides),
        sizes.estimate("scenario=training", f"backend.model={llama}", SHAPES, *overrides),
    )
    assert not plan.unknown
    for part in PARTS:
        assert getattr(plan, part) == pytest.approx(getattr(result, part), rel=0.1 if part == PARTS[-1] else 0.02), part
    assert plan.peak > plan.weights + plan.optimizer + max(plan.gradients, plan.activations)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "left_out"),
    [
        ("YolosForObjectDetection", "loss"),
        ("LlavaForConditionalGeneration", "image encoder"),
    ],
)
def test_the_plan_says_what_it_leaves_out_of_a_model_that_needs_real_values(tmp_path, class_name, left_out):
    model = f"backend.model={zoo.save(tmp_path, class_name)}"
    plan = sizes.estimate("scenario=training", model)
    assert plan.activations == pytest.approx(measured(model).activations, rel=0.25) and left_out in plan.caveats[0]


@pytest.mark.slow
def test_the_plan_keeps_what_it_knows_of_a_model_that_it_cannot_run(tmp_path):
    plan = sizes.estimate("scenario=training", f"backend.model={zoo.save(tmp_path, 'Wav2Vec2ForCTC')}")
    assert list(plan.unknown) == ["activations"] and plan.peak is None
    assert plan.optimizer == pytest.approx(2 * plan.gradients, rel=0.01) and plan.gradients == plan.weights


@pytest.mark.slow
def test_the_plan_shares_out_what_a_strategy_does(llama):
    def plan(strategy):
        words = ("scenario=training", "launcher=torchrun", f"scenario.strategy={strategy}")
        found = sizes.estimate(f"backend.model={llama}", *words)
        return [round(getattr(found, part) / 4 / found.parameters, 1) for part in PARTS[:3]]

    assert plan("ddp") == [1, 1, 2] and plan("fsdp") == [0.5, 0.5, 1] and plan("zero2") == [1, 0.5, 1.5]


def test_the_plan_gives_the_reason_that_a_run_would(llama):
    plan = sizes.estimate("scenario=training", f"backend.model={llama}", "quantization=bnb_nf4")
    assert plan.weights and "backend.peft_type=lora" in plan.unknown["gradients"]


def test_a_run_for_memory_alone_takes_a_step_with_the_optimizers_state():
    result = train(*own(trainees.blocks), "scenario={memory:true,latency:false,warmup_runs:auto}")
    assert len(result.rank["training"]["losses"]) >= 2 and not result.rank["calls"] and not result.rank["warmup"]


def test_merging_no_saved_adapter_leaves_lora_as_it_is(llama):
    plain, merged = (measured(f"backend.model={llama}", LORA, f"backend.merge_adapter={on}") for on in (False, True))
    assert merged.gradients == plain.gradients < plain.weights / 2
