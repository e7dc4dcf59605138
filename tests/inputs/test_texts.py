"""Calls on the user's own texts and chats: what the model is given, what is counted, and what a result keeps."""

import json

import pytest
import torch
import transformers
from support import readers, workloads
from support.commands import QUICK
from support.readers import said
from support.workloads import calls, of_lengths

from steadybench.analysis.assemble import warnings_of
from steadybench.analysis.metrics import compute
from steadybench.core import samples
from steadybench.core.errors import Unsupported

LENGTHS = [4, 60, 5, 6, 7, 40, 3]


@pytest.fixture
def mixed(tmp_path):
    return of_lengths(tmp_path / "mixed.txt", LENGTHS)


def given_to(scenario):
    """The masks of the calls from now on. A call takes a second for each position."""
    now, masks = [0.0], []
    scenario.clock.now = lambda: now[0]

    def see(module, args, kwargs):
        masks.append(kwargs["attention_mask"])
        now[0] += masks[-1].numel()

    scenario.engine.base.register_forward_pre_hook(see, with_kwargs=True)
    return masks


@pytest.mark.parametrize(("order", "seconds"), [("file", [180, 120, 3]), ("sorted", [180, 18, 3])])
def test_mixed_lengths_give_the_true_totals(live, encoder, mixed, order, seconds):
    keys = ("scenario.input_shapes.batch_size=3", f"scenario.input_order={order}", "scenario.iterations=7")
    scenario = live(f"backend.model={encoder}", f"scenario.inputs={mixed}", *keys)
    given_to(scenario)
    scenario.measure()
    record = scenario.finish()
    scenario.engine.add_work(record)
    found, about = compute([[record]]), record["effective"]["inputs"]
    assert samples.latencies([record]) == seconds * 3
    assert found["forward.throughput"]["value"] == pytest.approx(7 / sum(seconds))
    assert found["forward.token_throughput"]["value"] == pytest.approx(125 / sum(seconds))
    assert found["efficiency.flops"]["min"] == found["efficiency.flops"]["max"]  # of the batch that was counted
    assert (about["rows"], about["tokens"], about["truncated"]) == (7, 125, 0)
    assert about["padding"] == pytest.approx(1 - 125 / sum(seconds), abs=1e-6)
    assert about["lengths"] == {"min": 3, "median": 6, "max": 60}
    codes = {notice["code"] for notice in warnings_of([{"ranks": [record]}], [], None)}
    assert codes <= {"busy", "throttled"}  # a long batch is no outlier


def test_a_round_has_the_same_rows_whatever_the_batch_size_order_and_seed(live, encoder, tmp_path):
    path = of_lengths(tmp_path / "many.txt", range(3, 43))
    seen = []
    for size, order in ((1, "file"), (4, "sorted")):
        keys = (f"scenario.input_shapes.batch_size={size}", f"scenario.input_order={order}", f"backend.seed={size}")
        scenario = live(f"backend.model={encoder}", f"scenario.inputs={path}", "scenario.input_rows=10", *keys)
        masks = given_to(scenario)
        scenario.calls = scenario.turn(2)
        seen.append(sorted(torch.cat([mask.sum(1) for mask in masks]).tolist()))
        rounds = samples.rounds([scenario.finish()])
        assert [sum(call["rows"] for call in ranks[0]["calls"]) for ranks in rounds] == [10, 10]
    assert seen[0] == seen[1] and len(set(seen[0])) == 10


def test_the_warm_up_meets_every_batch(live, encoder, mixed):
    scenario = live(f"backend.model={encoder}", f"scenario.inputs={mixed}")
    given_to(scenario)
    scenario.warmup, _ = scenario.loop.warm_up(7, 0)
    assert sorted(scenario.warmup) == sorted(LENGTHS) and scenario.round_seconds() == pytest.approx(125)


def test_a_cut_is_counted_and_warned_of_unless_it_was_asked_for(encoder, tmp_path):
    path = of_lengths(tmp_path / "long.txt", [10, 200, 30])
    unasked, asked = workloads.run(encoder, path), workloads.run(encoder, path, shapes={"sequence_length": 20})
    assert [call["tokens"] for call in calls(unasked)] == [10, 128, 30]
    assert "1 of 3 rows were cut to 128 tokens" in said(unasked, "truncated") and "line 2" in said(unasked, "truncated")
    assert (asked.effective["inputs"]["tokens"], asked.effective["inputs"]["truncated"]) == (50, 2)
    assert not said(asked, "truncated")


def test_a_pair_is_what_the_tokenizer_makes_of_it(live, tmp_path):
    model = readers.save(tmp_path / "model", "BertForSequenceClassification")
    rows = [{"premise": "the film", "hypothesis": "very good"}, {"premise": "a", "hypothesis": "plot"}]
    path = readers.write(tmp_path / "pairs.csv", rows)
    scenario = live(f"backend.model={model}", f"scenario.inputs={path}", "scenario.input_shapes.batch_size=2")
    truth = readers.load(model)[1](["the film", "a"], ["very good", "plot"], padding=True)
    assert {name: array.tolist() for name, array in scenario.engine.workload.inputs.items()} == dict(truth)


@pytest.mark.parametrize(
    "head",
    ["BertForMaskedLM", "BertForTokenClassification", "BertForQuestionAnswering", "LlamaForSequenceClassification"],
)
def test_other_heads_take_a_padded_batch(tmp_path, head):
    rows = [{"question": "the film", "context": "very good"}, {"question": "a", "context": "plot"}]
    model, path = readers.save(tmp_path / "model", head), readers.write(tmp_path / "rows.csv", rows)
    result = workloads.run(model, path, 2, drift=True)
    assert result.effective["inputs"]["tokens"] == (12 if "Question" in head or "Sequence" in head else 7)  # pairs
    assert result.value("quality.kl") == 0


def test_what_cannot_take_rows_refuses_them(live, mixed, tmp_path):
    with pytest.raises(Unsupported, match="a row for multiple-choice"):
        workloads.run(readers.save(tmp_path / "model", "BertForMultipleChoice"), mixed)
    (tmp_path / "mine.py").write_text("import torch\ndef make():\n    return torch.nn.ReLU(), torch.ones(2)\n")
    with pytest.raises(Unsupported, match="model=custom makes its own inputs"):
        live("model=custom", f"model.factory={tmp_path}/mine.py:make", f"scenario.inputs={mixed}")


def chats(path, *texts):
    turns = [[{"from": "human", "value": text}, {"from": "gpt", "value": "dull"}] for text in texts]
    return readers.write(path, [{"conversations": conversation} for conversation in turns])


def test_a_chat_goes_through_the_template_and_keeps_its_end(talker, encoder, tmp_path):
    path = chats(tmp_path / "chats.jsonl", "good", "the very very bad")
    result = workloads.run(talker, path, 2, shapes={"sequence_length": 4}, new_tokens=2, input_examples=2)
    assert result.effective["inputs"]["examples"] == ["film good plot", "very very bad plot"]
    assert result.effective["inputs"]["tokens"] == 7
    with pytest.raises(Unsupported, match="has no chat template"):
        workloads.run(encoder, path)


def test_a_natural_stop_counts_what_each_prompt_gives_alone(talker, mixed):
    model, tokenizer = readers.load(talker)
    prompts = [tokenizer(text, return_tensors="pt")["input_ids"] for text in mixed.read_text().split("\n")]
    truth = [model.generate(ids, max_new_tokens=8).shape[1] - ids.shape[1] for ids in prompts]
    natural, fixed = (workloads.run(talker, mixed, 3, new_tokens=8, stop=stop) for stop in ("natural", "length"))
    assert natural.effective["generated_tokens"] == sum(truth) < 56 == sum(map(samples.generated, calls(fixed)))
    seconds = sum(call["latency"] for call in calls(natural))
    assert natural.value("generate.throughput") == pytest.approx(sum(truth) / seconds)
    assert not said(natural, "token_count")


def test_sampling_draws_the_same_tokens_in_every_round_and_others_with_another_seed(talker, mixed):
    keys = {"new_tokens": 12, "stop": "natural", "generate_kwargs": {"do_sample": True}, "iterations": 4}
    one, other = (workloads.run(talker, mixed, 4, {"seed": seed}, **keys) for seed in (1, 2))
    lengths = [[call.get("row_tokens") for call in calls(result)] for result in (one, other)]
    assert lengths[0][:2] == lengths[0][2:] != lengths[1][2:]


def test_the_cosine_is_that_of_the_two_models_embeddings(encoder, mixed):
    plain, half = (workloads.run(encoder, mixed, 2, {"torch_dtype": d}, drift=True) for d in ("float32", "bfloat16"))
    model, tokenizer = readers.load(encoder)
    each = [tokenizer(text, return_tensors="pt") for text in mixed.read_text().split("\n")]
    models = model, transformers.BertModel.from_pretrained(encoder, dtype=torch.bfloat16)
    a, b = (torch.cat([m(**inputs).last_hidden_state.double().mean(1) for inputs in each]) for m in models)
    distance = 1 - torch.cosine_similarity(a, b).mean().item()
    assert plain.value("quality.cosine") == 1 and half.metrics["quality.cosine"]["count"] == 7
    assert 1 - half.value("quality.cosine") == pytest.approx(distance, rel=0.01) and distance > 1e-5


def test_an_encoder_decoder_drifts_along_the_references_answer(tmp_path, mixed):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 256}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    readers.load(readers.save(tmp_path / "bert", "BertModel"))[1].save_pretrained(tmp_path / "t5")
    result = workloads.run(tmp_path / "t5", mixed, 2, new_tokens=2, drift=True, input_rows=2)
    assert result.value("quality.kl") == 0 and readers.column(result, "predictions") == [32, 32]


def test_a_quantized_checkpoint_drifts_from_the_original_that_is_named(talker, encoder, mixed, tmp_path):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.LlamaForCausalLM.from_pretrained(talker, quantization_config=nf4).save_pretrained(tmp_path / "nf4")
    readers.load(talker)[1].save_pretrained(tmp_path / "nf4")
    keys = {"drift": True, "new_tokens": 1, "input_rows": 2}
    with pytest.raises(Unsupported, match=r"Name its original with scenario\.drift_reference"):
        workloads.run(tmp_path / "nf4", mixed, **keys)
    with pytest.raises(Unsupported, match="is not the original"):
        workloads.run(tmp_path / "nf4", mixed, drift_reference=str(encoder), **keys)
    assert workloads.run(tmp_path / "nf4", mixed, drift_reference=str(talker), **keys).value("quality.kl") > 1e-3


def test_onnx_runtime_is_given_each_batch(live, encoder, mixed):
    pytest.importorskip("onnxruntime")
    keys = ("scenario.input_shapes.batch_size=3", "backend=onnxruntime")
    scenario = live(f"backend.model={encoder}", f"scenario.inputs={mixed}", *keys)
    model = readers.load(encoder)[0]
    for index, batch in enumerate(scenario.engine.workload.batches):
        assert scenario.loop.call(index)["tokens"] == sum(LENGTHS[3 * index : 3 * index + 3])
        truth = model(**{name: torch.from_numpy(array) for name, array in batch.inputs.items()})[0]
        assert torch.allclose(torch.from_numpy(scenario.call()[0]), truth, atol=1e-3)


def test_keys_without_effect_are_noted(live, encoder, mixed):
    keys = ("scenario.input_shapes.padding=0.5", "scenario.input_shapes.batch_size=9", "scenario.stop=natural")
    notes = said(live(f"backend.model={encoder}", f"scenario.inputs={mixed}", *keys).session, "not_applicable")
    assert all(key in notes for key in ("input_shapes.padding", "batch_size above 7", "scenario.stop"))
    alone = live(f"backend.model={encoder}", "scenario.input_order=sorted")
    assert "scenario.inputs is not set" in said(alone.session, "not_applicable")


def test_a_changed_file_is_measured_again_and_none_of_its_text_is_kept(bench, encoder, tmp_path, monkeypatch):
    path = tmp_path / "rows.csv"
    path.write_text("confidential,\ntext,id\nconfidential film,1\nthe plot,2\n")
    words = (f"backend.model={encoder}", f"scenario.inputs={path}", "scenario.efficiency=false", "resume=true", *QUICK)
    words += ("launcher=inline", "scenario.memory=false")
    first, before = bench(*words), tmp_path / "before"
    stored = first.ok
    assert bench(*words).ok == stored and "2 texts · 19 tokens" in " ".join(first.out.split())
    monkeypatch.chdir(first.folder)
    assert bench("report", ".").code == 0 and (first.folder / "report.html").exists()
    kept = [first.out, first.err, *(file.read_text() for file in first.folder.rglob("*") if file.is_file())]
    assert not any("confidential" in text for text in kept)
    before.mkdir()
    (before / "result.json").write_text(json.dumps(stored))
    path.write_text("text,id\nthe plot,2\n")
    again = bench(*words)
    assert again.ok["effective"]["inputs"]["rows"] == 1 and "the data" in again.err
    assert "The inputs differ (2 rows against 1" in " ".join(bench("compare", before, again.folder).out.split())


@pytest.mark.slow
def test_both_sides_of_a_gate_meet_whole_passes(bench, encoder, mixed):
    sides = ("--baseline", "scenario.input_shapes.batch_size=7", "--candidate", "scenario.input_shapes.batch_size=3")
    words = (f"backend.model={encoder}", f"scenario.inputs={mixed}", "--metric", "forward.throughput", "--budget", "15")
    run = bench("gate", *words, *sides)
    pair = json.loads(next(run.folder.rglob("pair-0001.json")).read_text())
    old, new = (
        [sum(c["rows"] for c in r[0]["calls"]) for r in samples.rounds(s["ranks"])] for s in pair["sides"].values()
    )
    assert old == new and set(old) == {7} and "The inputs differ" not in run.out


@pytest.mark.slow
def test_a_real_chat_model_ends_its_answers(tmp_path):
    path = chats(tmp_path / "chats.jsonl", "What is the capital of France? Answer in one word.", "Say hello.")
    keys = {"stop": "natural", "new_tokens": 60, "input_examples": 1}
    result = workloads.run("HuggingFaceTB/SmolLM2-135M-Instruct", path, 2, {"torch_dtype": "float32"}, **keys)
    assert result.effective["inputs"]["examples"][0].endswith("one word.<|im_end|>\n<|im_start|>assistant\n")
    assert 2 < result.effective["generated_tokens"] < 120
