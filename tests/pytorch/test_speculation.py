"""Speculative decoding: its tokens, its counts, and its times against a clock that the models themselves move."""

import json
import re
import shutil

import pytest
import torch
import transformers
from support import models
from support.commands import QUICK
from support.lettered import with_tokenizer
from support.started import FORWARD, effective, said

from steadybench.analysis.metrics import compute
from steadybench.core.errors import PointFailure, Unsupported
from steadybench.hf.models import census

LOOKUP = "backend.prompt_lookup=true"
ALWAYS_DRAFTS = "scenario.generate_kwargs.assistant_confidence_threshold=0"
THIRTEEN = "scenario.new_tokens=13"


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A draft with the model's vocabulary, and other weights."""
    return models.save_llama(tmp_path_factory.mktemp("models") / "stranger", num_hidden_layers=1, hidden_size=32)


def measured(scenario):
    """Its record and figures, when a pass through the model takes 10 s and one through the draft 1 s."""
    now = [0.0]
    scenario.clock.now = lambda: now[0]
    for model, seconds in ((scenario.engine.base, 10), (scenario.engine.draft, 1)):
        if model is not None:
            model.register_forward_hook(lambda *_, seconds=seconds: now.__setitem__(0, now[0] + seconds))
    scenario.measure()
    record = scenario.finish()
    scenario.engine.add_work(record)
    return record, compute([[record]])


def test_a_draft_that_is_always_right_gives_the_true_times(start, llama):
    scenario = start(llama, f"backend.draft_model={llama}", "backend.draft_tokens=3", ALWAYS_DRAFTS, THIRTEEN)
    record, found = measured(scenario)
    # Three steps of three proposals and the model's own token, then a last token with nothing proposed.
    assert record["calls"][0]["token_times"] == [13] * 4 + [26] * 4 + [39] * 4 + [49]
    truth = {
        "generate.ttft": 13,
        "generate.itl": 36 / 12,
        "decode.throughput": 12 / 36,
        "generate.throughput": 13 / 49,
        "speculation.acceptance_rate": 1,
        "speculation.tokens_per_step": 13 / 4,
        "speculation.step_latency": 13,
    }
    assert {name: found[name]["value"] for name in truth} == pytest.approx(truth)
    assert found["generate.itl"]["min"] == 3
    assert all("speculative" in found[f"efficiency.{name}"]["unavailable"] for name in ("mbu", "mfu", "bandwidth"))


@pytest.mark.parametrize("way", [LOOKUP, "scenario.generate_kwargs.prompt_lookup_num_tokens=3", "draft"])
def test_the_tokens_are_greedys_and_the_counts_are_what_the_model_was_given(start, llama, stranger, way):
    many = "scenario.new_tokens=40"
    greedy = start(llama, many).call()
    scenario = start(llama, many, f"backend.draft_model={stranger}" if way == "draft" else way)
    assert torch.equal(scenario.call(), greedy)
    widths = []
    with scenario.engine.base.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1])):
        call = scenario.loop.call()
    assert (call["steps"], call["drafted"]) == (len(widths), sum(widths) - len(widths)) and call["drafted"]
    assert call["new_tokens"] == len(call["token_times"]) == 40


def test_an_encoder_decoder_counts_from_its_own_prompt(start, t5):
    record, found = measured(start(t5, f"backend.draft_model={t5}", "backend.draft_tokens=3", ALWAYS_DRAFTS, THIRTEEN))
    assert (record["calls"][0]["new_tokens"], found["generate.ttft"]["value"]) == (13, 13)


def test_tokens_that_all_come_at_once_have_no_time_between_them(start, llama):
    _, found = measured(start(llama, f"backend.draft_model={llama}", ALWAYS_DRAFTS))
    assert found["generate.ttft"]["value"] == found["generate.latency"]["value"] == 12
    assert {found[name]["unavailable"] for name in ("generate.itl", "decode.throughput")} == {
        "all the new tokens came in one step"
    }


def test_plain_decoding_has_no_metric_of_speculation(start, llama):
    _, found = measured(start(llama))
    assert found["generate.itl"]["value"] == 10 and not [name for name in found if name.startswith("speculation.")]


def test_the_draft_has_the_models_dtype_and_counts_in_its_weights(start, llama, stranger):
    scenario = start(llama, f"backend.draft_model={stranger}", "backend.torch_dtype=bfloat16", "scenario.memory=true")
    engine, record = scenario.engine, scenario.finish()
    own, draft = census.weight_bytes(engine.base), record["effective"]["draft"]
    assert engine.draft.dtype == torch.bfloat16 and draft["parameters"] == engine.draft.num_parameters()
    assert record["effective"]["parameters"] == engine.base.num_parameters()
    assert record["memory"]["memory.weights"] == [own + census.weight_bytes(engine.draft)]


def test_the_drafts_own_settings_do_not_change_the_work_from_call_to_call(start, llama, tmp_path):
    draft = shutil.copytree(llama, tmp_path / "draft")
    before = start(llama, f"backend.draft_model={draft}").finish()["environment"]["model_files"]
    own = {"stop_strings": ["a"], "num_assistant_tokens": 1, "num_assistant_tokens_schedule": "heuristic"}
    (draft / "generation_config.json").write_text(json.dumps(own))
    scenario = start(llama, f"backend.draft_model={draft}", ALWAYS_DRAFTS, THIRTEEN)
    assert scenario.first_call["steps"] == scenario.loop.call()["steps"] == 4  # of 2, 4, 6 and 1 tokens
    assert scenario.finish()["environment"]["model_files"] != before


@pytest.mark.slow
def test_a_draft_runs_with_its_saved_adapter(start, llama, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained(llama), config)
    adapted.save_pretrained(tmp_path)
    draft, prompt = start(llama, f"backend.draft_model={tmp_path}").engine.draft, torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(draft(prompt).logits, adapted(prompt).logits)


@pytest.mark.slow
def test_a_draft_with_another_vocabulary_proposes_through_text(start, tmp_path):
    model, draft = with_tokenizer(tmp_path / "model", "abcdef"), with_tokenizer(tmp_path / "draft", "fedcbag")
    greedy = start(model, THIRTEEN).call()
    scenario = start(model, f"backend.draft_model={draft}", THIRTEEN)
    assert torch.equal(scenario.call(), greedy) and scenario.first_call["drafted"]
    assert len(scenario.first_call["token_times"]) == 13 and not effective(scenario)["draft"]["same_vocabulary"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((LOOKUP, "scenario.input_shapes.batch_size=2"), "Set scenario.input_shapes.batch_size=1"),
        ((LOOKUP, "scenario.generate_kwargs.num_beams=2"), "Set scenario.generate_kwargs.num_beams=1"),
        ((LOOKUP, "scenario.generate_kwargs.use_cache=false"), "Set scenario.generate_kwargs.use_cache=true"),
        ((LOOKUP, "backend.draft_model={llama}"), "would both propose tokens"),
        (("backend.draft_model={bert}",), "backend.draft_model: .* Name one that generates"),
        (("backend.draft_model={t5}",), "vocabulary of 128 tokens and the model one of 256"),
        (("scenario.generate_kwargs.assistant_model=gpt2",), "Use backend.draft_model=gpt2"),
        (("scenario.generate_kwargs.cache_implementation=paged",), "paged turns to continuous batching"),
    ],
)
def test_what_cannot_work_is_refused_before_the_load(refusal, llama, bert, t5, overrides, words):
    assert re.search(words, refusal(llama, *(text.format(llama=llama, bert=bert, t5=t5) for text in overrides)))


def test_a_stop_string_is_refused(refusal, tmp_path):
    words = (LOOKUP, "scenario.stop=natural", "scenario.generate_kwargs.stop_strings=[a]")
    assert "may accept tokens past" in refusal(with_tokenizer(tmp_path / "model", "abcdef"), *words)


def test_lookup_keeps_within_learned_positions(start, refusal, tmp_path):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=4, n_positions=40, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    words, length = (LOOKUP, "scenario.new_tokens=4"), "scenario.input_shapes.sequence_length"
    assert f"{length}=26" in refusal(tmp_path, *words, f"{length}=36")
    assert start(tmp_path, *words, f"{length}=26").call() is not None


@pytest.mark.slow
def test_a_count_of_speculation_can_be_tuned_and_gated_alone(bench, llama):
    words = (f"backend.model={llama}", f"backend.draft_model={llama}", ALWAYS_DRAFTS, THIRTEEN)
    run = bench("tune", *words, "backend.draft_tokens=1,3", "--maximize", "speculation.tokens_per_step")
    assert run.out.startswith("Winner: draft_tokens=3"), run.out + run.err
    sides = ("--baseline", "backend.draft_tokens=3", "--candidate", "backend.draft_tokens=1")
    assert bench("gate", *words, *sides, "--metric", "speculation.tokens_per_step").out.startswith("Regression")


def test_lookup_runs_in_a_static_cache_that_has_room(start, refusal, llama):
    static = (LOOKUP, "backend.cache_implementation=static", "scenario.new_tokens=40")
    assert "Set scenario.generate_kwargs.max_cache_len" in refusal(llama, *static)
    assert start(llama, *static, "scenario.generate_kwargs.max_cache_len=58").first_call["new_tokens"] == 40


def test_a_draft_that_fails_is_named(start, llama, tmp_path):
    with pytest.raises(PointFailure, match=r"backend\.draft_model: .*config\.json"):
        start(llama, f"backend.draft_model={tmp_path}")
    short = transformers.GPT2Config(vocab_size=256, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(short).save_pretrained(tmp_path)
    with pytest.raises(Unsupported, match=r"backend\.draft_model=.* cannot be used here"):
        start(llama, f"backend.draft_model={tmp_path}")


def test_keys_without_effect_are_noted(start, llama):
    assert "backend.prompt_lookup does not apply" in said(start(llama, LOOKUP, FORWARD), "not_applicable")
    assert "backend.draft_tokens does not apply" in said(start(llama, "backend.draft_tokens=2"), "not_applicable")


@pytest.mark.slow
def test_the_terminal_names_the_draft_and_warns_of_random_inputs(bench, llama):
    run = bench(f"backend.model={llama}", f"backend.draft_model={llama}", "launcher=inline", THIRTEEN, *QUICK)
    assert run.ok["metrics"]["speculation.acceptance_rate"]["value"] == 1
    text = " ".join(run.out.split())
    assert "13 out · draft" in text and "Acceptance rate 100%" in text and "Load and memory include the draft" in text
    assert "speculation_on_random" in text


@pytest.mark.slow
def test_a_gate_sees_a_draft_that_became_useless(bench, llama, stranger):
    sides = ("--baseline", f"backend.draft_model={llama}", "--candidate", f"backend.draft_model={stranger}")
    shared = (f"backend.model={llama}", "backend.draft_tokens=3", ALWAYS_DRAFTS, THIRTEEN)
    run = bench("gate", *shared, *sides, "--metric", "generate.itl", "--metric", "speculation.tokens_per_step")
    assert run.code == 1 and "Traceback" not in run.err and "speculation.tokens_per_step" in run.out, run.out + run.err
