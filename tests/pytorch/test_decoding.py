"""Where rows end, and what becomes of each of transformers' generation settings."""

import json
import shutil

import pytest
import torch
import transformers
from support.commands import QUICK
from support.lettered import with_tokenizer
from support.started import effective, said

from steadybench.core import samples
from steadybench.core.errors import ConfigError, Unsupported
from steadybench.hf.models import internals
from steadybench.measure.engine import Tokens

NATURAL = ("scenario.stop=natural", "scenario.new_tokens=12")
# fmt: off
SET_ASIDE = {
    "do_sample": True, "num_beams": 4, "num_return_sequences": 4, "num_beam_groups": 2, "diversity_penalty": 1.0,
    "constraints": [[1]], "force_words_ids": [[7]], "penalty_alpha": 0.6, "dola_layers": "high", "token_healing": True,
    "continuous_batching_config": {"block_size": 8}, "compile_config": {"mode": "default"},
    "prompt_lookup_num_tokens": 3, "assistant_early_exit": 1, "use_mtp": True, "speculation_type": "dflash",
    "assistant_ensemble_weight": 0.5, "is_assistant": True, "stop_strings": ["a"], "max_time": 1e-9,
    "exponential_decay_length_penalty": [1, 9.0], "cache_implementation": "paged",
}
IDLE = {
    "max_length": 2, "max_new_tokens": 1, "min_length": 50, "min_new_tokens": 50, "early_stopping": True,
    "temperature": 0.5, "top_k": 4, "top_p": 0.5, "min_p": 0.1, "top_h": 0.5, "typical_p": 0.5, "epsilon_cutoff": 0.01,
    "eta_cutoff": 0.01, "length_penalty": 2.0, "low_memory": True, "output_scores": True, "output_logits": True,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": [2, 3], "decoder_start_token_id": 0,
    "num_assistant_tokens": 3, "num_assistant_tokens_schedule": "heuristic", "assistant_confidence_threshold": 0.1,
    "max_matching_ngram_size": 3, "assistant_lookbehind": 3, "target_lookbehind": 3,
}
FREE = {
    "forced_bos_token_id": 5, "forced_eos_token_id": 2, "suppress_tokens": [7], "begin_suppress_tokens": [8],
    "return_dict_in_generate": True,
}
SHOWN = {
    "use_cache": False, "cache_config": {"nbits": 4}, "max_cache_len": 64, "repetition_penalty": 1.2,
    "encoder_repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2,
    "bad_words_ids": [[9]], "renormalize_logits": True, "remove_invalid_values": True, "sequence_bias": [[[9], 1.0]],
    "guidance_scale": 2.0, "watermarking_config": {"bias": 1.0}, "output_attentions": True,
    "output_hidden_states": True, "disable_compile": True, "prefill_chunk_size": 4,
}
# fmt: on
EVERY = SET_ASIDE | IDLE | FREE | SHOWN


@pytest.fixture
def saved(llama, tmp_path):
    def save(settings):
        folder = shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return save


def given(key, value):
    text = json.dumps(value)
    return f"scenario.generate_kwargs.{key}=" + (text.replace('"', "") if isinstance(value, dict) else text)


def test_the_table_has_every_field():
    assert EVERY.keys() == internals.generation_defaults().keys()


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": ["a"]},
        {"num_beams": 4, "num_return_sequences": 4},
        {"penalty_alpha": 0.6, "top_k": 4},
        SET_ASIDE | IDLE,
        *(pytest.param({key: value}, marks=pytest.mark.slow, id=key) for key, value in (SET_ASIDE | IDLE).items()),
    ],
)
def test_a_checkpoints_own_way_of_decoding_is_set_aside(start, llama, saved, settings):
    scenario = start(saved(settings))
    prompt = torch.from_numpy(scenario.engine.workload.inputs["input_ids"])
    greedy = transformers.LlamaForCausalLM.from_pretrained(llama).generate(prompt, min_new_tokens=3, max_new_tokens=3)
    assert torch.equal(scenario.call(), greedy) and len(scenario.first_call["token_times"]) == 3
    found, aside = effective(scenario), {key: value for key, value in settings.items() if key in SET_ASIDE}
    assert (found["decoding"], found.get("set_aside", {})) == ({}, aside)
    if aside.keys() - {"do_sample", "num_beams"}:
        assert all(f"{key}=" in said(scenario, "not_applicable") for key in aside)
    else:
        assert not scenario.session.warnings


@pytest.mark.slow
@pytest.mark.parametrize("key", FREE | SHOWN)
def test_a_checkpoints_other_settings_run_and_are_shown_if_they_cost(start, saved, key):
    scenario = start(saved({key: EVERY[key]}))
    assert len(scenario.first_call["token_times"]) == 3 and "set_aside" not in effective(scenario)
    assert (f"{key}=" in said(scenario, "checkpoint_decoding")) == (key in SHOWN)


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
@pytest.mark.parametrize("key", EVERY)
def test_each_field_that_the_user_gives_works_or_is_refused_by_name(start, llama, key, is_wrong):
    try:
        scenario = start(llama, given(key, "wrong" if is_wrong else EVERY[key]))
        scenario.finish()
    except ConfigError as refusal:
        assert key in str(refusal)
    else:
        assert scenario.first_call["new_tokens"] == 3 or key == "exponential_decay_length_penalty"


@pytest.mark.parametrize("key", ["streamer", "logits_processor", "generation_config", "cache", "repetition_penalty"])
def test_an_argument_that_generate_cannot_take_is_named(start, llama, key):
    with pytest.raises(Unsupported, match=rf'generate_kwargs\.{key}="text" cannot be used here'):
        start(llama, "scenario.generate_kwargs.no_repeat_ngram_size=2", given(key, "text"))


def test_a_checkpoints_setting_that_fails_is_named_and_the_advice_works(start, saved):
    folder = saved({"bad_words_ids": [[999]]})
    with pytest.raises(Unsupported, match="The checkpoint's bad_words_ids") as caught:
        start(folder)
    assert start(folder, str(caught.value).rpartition("Add ")[2][:-1]).first_call["new_tokens"] == 3
    with pytest.raises(Unsupported, match=r"generation_config\.json of .* is not valid: `early_stopping`"):
        start(saved({"early_stopping": "often"}))


@pytest.mark.slow
def test_the_note_on_a_checkpoints_beams_gives_the_keys_that_restore_them(bench, start, saved):
    folder = saved({"num_beams": 2})
    run = bench(f"backend.model={folder}", "launcher=inline", "scenario.efficiency=false", *QUICK)
    assert "To measure it, add scenario.generate_kwargs.num_beams=2." in " ".join(run.out.split())
    found = effective(start(folder, given("num_beams", 2)))
    assert found["decoding"] == {"num_beams": 2} and "set_aside" not in found


def test_a_setting_that_waits_for_another_is_noted(start, llama):
    scenario = start(llama, given("temperature", 0.5))
    scenario.finish()
    assert "temperature does not apply: scenario.generate_kwargs.do_sample is not" in said(scenario, "not_applicable")


@pytest.fixture(scope="module")
def lettered(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("models") / "lettered", "abcdefgh")


@pytest.mark.parametrize("stop", [None, "b"])
def test_each_row_is_counted_to_its_own_end(start, lettered, stop):
    sampled = (given("do_sample", True), given("pad_token_id", 2), "scenario.input_shapes.batch_size=6")
    scenario = start(lettered, *NATURAL, *sampled, *[given("stop_strings", [stop])] * bool(stop))
    call = scenario.loop.call()
    scenario.session.reseed()
    ends = {2, 4} if stop else {2}
    rows = scenario.call()[:, 8:].tolist()
    truth = [next((place for place, token in enumerate(row, 1) if token in ends), 12) for row in rows]
    assert call["row_tokens"] == scenario.first_call["row_tokens"] == truth and samples.generated(call) == sum(truth)
    assert call["new_tokens"] == len(call["token_times"]) == max(truth)


def test_rows_in_padded_batches_end_where_they_would_alone(start, lettered, tmp_path):
    texts = ["abc", "hgfedcba", "a", "ddee", "fhfhfh", "cab", "gg"]
    (tmp_path / "rows.txt").write_text("\n".join(texts))
    model = transformers.LlamaForCausalLM.from_pretrained(lettered)
    prompts = transformers.AutoTokenizer.from_pretrained(lettered)(texts)["input_ids"]
    alone = [model.generate(torch.tensor([row]), max_new_tokens=12, eos_token_id=[2, 4, 7]) for row in prompts]
    truth = [made.shape[1] - len(row) for made, row in zip(alone, prompts, strict=True)]
    batches = (f"scenario.inputs={tmp_path / 'rows.txt'}", "scenario.input_shapes.batch_size=3")
    calls = start(lettered, *NATURAL, *batches, given("eos_token_id", [2, 4, 7])).turn(1)
    counted = [count for call in calls for count in call.get("row_tokens", [call["new_tokens"]] * call["sequences"])]
    assert counted == truth and len(set(truth)) > 1


def test_a_checkpoints_shortest_length_does_not_hold_a_natural_stop_back(start, saved):
    folder = saved({"eos_token_id": 2, "sequence_bias": [[[2], 100.0]], "min_length": 50})
    assert start(folder, *NATURAL).first_call["new_tokens"] == 1
    assert start(folder).first_call["new_tokens"] == 3


def test_a_step_past_the_last_token_has_no_time():
    assert Tokens(1, 2, steps=[1, 1, 1]).as_call(4, [1, 2, 3]) == {
        "latency": 4,
        "new_tokens": 2,
        "sequences": 1,
        "token_times": [1, 2],
    }
