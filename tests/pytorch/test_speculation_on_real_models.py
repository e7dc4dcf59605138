"""Speculative decoding on published models, against transformers' own greedy decoding."""

import json
from pathlib import Path

import pytest
import transformers
from support.commands import QUICK

pytestmark = pytest.mark.slow
CHATS = Path(__file__).parents[2] / "examples" / "repeat.jsonl"
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def one_pass(scenario):
    """The calls of a pass over the inputs, and the tokens of each."""
    made, count = [], scenario.engine.count
    scenario.engine.count = lambda output: made.append(output.tolist()) or count(output)
    return scenario.turn(1), made


def test_prompt_lookup_repeats_text_with_greedys_tokens_in_fewer_steps(live):
    natural = ("scenario.stop=natural", "scenario.new_tokens=48", "scenario.warmup_runs=0")
    model = (f"backend.model={SMOL}", "backend.torch_dtype=float32")
    calls, made = one_pass(live(*model, f"scenario.inputs={CHATS}", "backend.prompt_lookup=true", *natural))
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    for line, call, tokens in zip(CHATS.read_text().splitlines(), calls, made, strict=True):
        chat = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        assert tokens == plain.generate(**prompt, max_new_tokens=48, do_sample=False).tolist()
        assert call["new_tokens"] == len(call["token_times"]) == len(tokens[0]) - prompt["input_ids"].shape[1]
    assert sum(call["new_tokens"] for call in calls) > 2 * sum(call["steps"] for call in calls)


def test_distilgpt2_drafts_for_gpt2_without_changing_a_token(live, bench, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("The capital of France is\nOnce upon a time, there was a\n")
    shared = (f"backend.model={GPT2}", f"scenario.inputs={prompts}", "scenario.new_tokens=16")
    draft = "backend.draft_model=distilbert/distilgpt2"
    _, greedy = one_pass(live(*shared))
    assert one_pass(live(*shared, draft))[1] == greedy
    result = bench(*shared, draft, *QUICK).ok
    assert 0 < result["metrics"]["speculation.acceptance_rate"]["value"] < 1
    assert result["effective"]["draft"]["parameters"] == 81_912_576
    assert "speculation_on_random" not in [notice["code"] for notice in result["warnings"]]
