"""A step does what a bare loop does, under each option, and one that fails is never a sample."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from support import adapters, readers, trainees
from support.readers import said
from support.trainees import bare_losses
from support.trials import losses, own, train

from steadybench.core.errors import PointFailure, Unsupported
from steadybench.engines.pytorch.training import strategies

FAST = "scenario.learning_rate=0.01"
SHAPES = "scenario.input_shapes={batch_size:2,sequence_length:8}"


def tensors(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def bare(model, result, **options):
    inputs = tensors(result.engine.workload.inputs)
    return bare_losses(model, lambda _: model(**inputs).loss, len(losses(result)), **options)


def test_by_default_the_loss_falls_as_in_a_bare_loop_with_dropout(bert):
    before = (bert / "model.safetensors").read_bytes()
    result = train(f"backend.model={bert}", SHAPES, "scenario.iterations=8")
    expected = bare(transformers.BertForSequenceClassification.from_pretrained(bert), result)
    assert losses(result) == expected and expected[-1] < expected[0]
    assert (result.value("train.first_loss"), result.value("train.last_loss")) == (expected[0], expected[-1])
    effective = result.effective
    assert (effective["optimizer"], effective["eval_mode"]) == ("AdamW", False)
    assert effective["trainable_parameters"] == effective["parameters"]
    assert not result.rank["warnings"] and (bert / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["scenario.optimizer=adamw_fused"], {"fused": True}),
        (["scenario.optimizer=adamw_8bit"], {"optimizer": bitsandbytes.optim.AdamW8bit}),
        (["scenario.optimizer=lion_8bit"], {"optimizer": bitsandbytes.optim.Lion8bit}),
        (["scenario.optimizer=adafactor"], {"optimizer": torch.optim.Adafactor}),
        (["scenario.optimizer=torch.optim.RMSprop"], {"optimizer": torch.optim.RMSprop}),
        (["scenario.optimizer_kwargs={betas:[0.5,0.6],weight_decay:3}"], {"betas": (0.5, 0.6), "weight_decay": 3}),
        (["scenario.optimizer=sgd", "scenario.max_grad_norm=0.1"], {"optimizer": torch.optim.SGD, "clip": 0.1}),
        (["scenario.optimizer=sgd", "scenario.gradient_accumulation_steps=3"], {"optimizer": torch.optim.SGD}),
        (["scenario.gradient_checkpointing=true"], {}),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_an_option_trains_as_in_a_bare_loop(llama, overrides, options):
    result = train(f"backend.model={llama}", SHAPES, FAST, *overrides)
    expected = bare(transformers.LlamaForCausalLM.from_pretrained(llama), result, lr=0.01, **options)
    assert losses(result) == pytest.approx(expected, rel=1e-5) and expected[-1] < expected[0]
    assert result.effective["optimizer"].startswith("fused") == ("fused" in options)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_computes_in_16_bits_and_keeps_float32_weights(llama, dtype):
    mixed = ("backend.autocast_enabled=true", f"backend.autocast_dtype={dtype}", "scenario.max_grad_norm=0.1")
    result = train(f"backend.model={llama}", SHAPES, "scenario={optimizer:sgd,learning_rate:1}", *mixed)
    plain = bare(
        transformers.LlamaForCausalLM.from_pretrained(llama), result, optimizer=torch.optim.SGD, lr=1, clip=0.1
    )
    assert losses(result) != plain and losses(result) == pytest.approx(plain, rel=0.01)
    effective = result.effective
    assert (effective["dtype"], effective["autocast"], effective["loss_scaling"]) == (
        "float32",
        dtype,
        dtype == "float16",
    )


@pytest.mark.slow
def test_a_compiled_model_trains_and_no_later_pass_compiles_it_again():
    compiled = ("backend.torch_compile=true", "backend.torch_compile_config.backend=aot_eager")
    result = train(*own(trainees.blocks), *compiled, "scenario={memory:true,efficiency:true}")
    assert losses(result) == pytest.approx(losses(train(*own(trainees.blocks))))
    assert result.effective["compiled_graphs"] == 1 and result.value("memory.activations")


@pytest.mark.parametrize("quantized", [False, True], ids=["lora", "qlora"])
def test_adapters_train_as_in_peft(llama, quantized):
    four_bits = ["quantization=bnb_nf4", "quantization.bnb_4bit_compute_dtype=float32"] * quantized
    result = train(f"backend.model={llama}", SHAPES, FAST, "backend.peft_type=lora", *four_bits)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    torch.manual_seed(42)
    base = transformers.LlamaForCausalLM.from_pretrained(
        llama, **{"quantization_config": settings} if quantized else {}
    )
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    expected = bare(model, result, lr=0.01)
    assert losses(result) == pytest.approx(expected, rel=1e-5) and expected[-1] < expected[0]
    assert result.effective["trainable_parameters"] == model.get_nb_trainable_parameters()[0]


def test_adapters_on_a_classifier_train_its_head_too(bert):
    result = train(f"backend.model={bert}", SHAPES, "backend.peft_type=lora")
    assert result.effective["trainable_parameters"] == 2 * 2 * 2 * 8 * 64 + 2 * 65


def test_a_saved_adapter_goes_on_training_and_a_merged_one_trains_every_weight(llama, tmp_path):
    adapters.trained(llama).save_pretrained(tmp_path)
    apart, merged = (train(f"backend.model={tmp_path}", SHAPES, f"backend.merge_adapter={on}") for on in (False, True))
    assert apart.effective["trainable_parameters"] == apart.effective["adapter_parameters"] > 0
    assert merged.effective["trainable_parameters"] == merged.effective["parameters"]
    assert losses(apart)[0] == pytest.approx(losses(merged)[0]) and losses(apart)[-1] < losses(apart)[0]


def test_a_step_accumulates_the_next_batches_of_the_users_rows(tmp_path):
    folder = readers.save(tmp_path / "model", "LlamaForCausalLM")
    texts = ["the film", "a good plot", "the plot was dull", "not bad", "very very very fine film", "in rome"]
    path = readers.write(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    steps = "scenario={gradient_accumulation_steps:2,input_shapes:{batch_size:2},warmup_runs:0}"
    result = train(f"backend.model={folder}", f"scenario.inputs={path}", steps)
    sizes = [(call["batch"], call["rows"], call["tokens"]) for call in result.rank["calls"]]
    assert sizes == [(0, 4, 9 + 10), (1, 4, 11 + 9)]
    seconds = sum(call["latency"] for call in result.rank["calls"])
    assert result.value("train.token_throughput") == pytest.approx(39 / seconds)
    model, tokenizer = readers.load(folder)
    total = 0
    for rows in (texts[4:], texts[:2]):  # the first step holds the largest batch
        ids = [tokenizer(text, return_tensors="pt")["input_ids"] for text in rows]
        total += sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in ids) / sum(
            row.numel() - 1 for row in ids
        )
    assert losses(result)[0] == pytest.approx(total / 2, rel=1e-4)


def test_a_chat_keeps_its_answer(tmp_path):
    folder = readers.save(tmp_path / "model", "LlamaForCausalLM")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    chat = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "was good"}]
    path = readers.write(tmp_path / "chats.jsonl", [{"messages": chat}])
    result = train(f"backend.model={folder}", f"scenario.inputs={path}", "scenario.input_examples=1")
    assert result.effective["inputs"]["examples"] == ["the film was good"]


@pytest.mark.parametrize("returns", ["output", "loss", "pair", "map"])
def test_the_loss_of_the_users_module_is_found_or_made(returns):
    result = train(*own(trainees.blocks, returns=returns, frozen=1), FAST)
    torch.manual_seed(42)
    module, rows = trainees.blocks(returns="output" if returns == "output" else "loss", frozen=1)
    expected = bare_losses(
        module, lambda _: module(rows).square().mean() if returns == "output" else module(rows), 4, lr=0.01
    )
    assert losses(result) == expected
    assert result.effective["loss"] == ("mean_square" if returns == "output" else "own")
    assert result.effective["trainable_parameters"] == result.effective["parameters"] * 2 / 3


def test_a_step_is_split_into_its_parts_and_counts_all_its_batches():
    """A wait never ends early, so lower bounds are exact."""
    result = train(*own(trainees.timed, forward_ms=5, backward_ms=15), "scenario.gradient_accumulation_steps=3")
    for call in result.rank["calls"]:
        assert call["parts"]["forward"] >= 0.015 and call["parts"]["backward"] >= 0.045
        assert call["parts"]["optimizer"] > 0 and sum(call["parts"].values()) == pytest.approx(call["latency"])
    fastest = result.metrics["train.latency"]["min"]
    assert result.metrics["train.throughput"]["max"] == pytest.approx(3 * 4 / fastest)
    assert result.metrics["train.token_throughput"]["max"] == pytest.approx(3 * 4 * 16 / fastest)


@pytest.mark.parametrize(("fault", "code"), [("loss", "failed_steps"), ("overflow", "loss_scale")])
def test_a_step_that_fails_is_reported_and_is_no_sample(fault, code):
    scaled = ["backend.autocast_enabled=true", "backend.autocast_dtype=float16"] * (fault == "overflow")
    result = train(*own(trainees.timed, forward_ms=10, failing="[1,4,5]", fault=fault), *scaled)
    assert [step["step"] for step in result.rank["training"]["failed"]] == [1, 4, 5]
    assert result.metrics["train.latency"]["count"] == 2 and result.metrics["train.latency"]["min"] >= 0.01
    assert result.value("first_call.latency") >= 0.01
    assert said(result, code).startswith("3 of 7 steps")
    assert [loss is None for loss in losses(result)] == [fault == "loss" and n in (1, 4, 5) for n in range(1, 8)]


def test_a_run_that_diverges_has_no_time(llama):
    with pytest.raises(PointFailure, match=r"diverged: from step 2 on, 5 steps gave a loss of NaN.*bfloat16"):
        train(f"backend.model={llama}", SHAPES, "backend.torch_dtype=float16")


def test_a_scaler_that_never_finds_its_scale_has_no_time(monkeypatch):
    monkeypatch.setattr(strategies.Alone, "has_updated", lambda self: False)
    with pytest.raises(PointFailure, match="32 steps changed no weight"):
        train(*own(trainees.timed))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("quantization=bnb_nf4", "Add backend.peft_type=lora"),
        ("backend.task=feature-extraction", "has no loss.*Set backend.task"),
        ("backend.peft_type=prefix_tuning scenario.gradient_checkpointing=true", "Remove scenario.gradient_check"),
        ("scenario.optimizer=paged_adamw_8bit", "Use adamw_8bit"),
        ("scenario.optimizer=torch.optim.Absent", "cannot be imported"),
        ("scenario.optimizer=torch.nn.Linear", "no subclass"),
        ("scenario.optimizer_kwargs.weight_decy=1", "Did you mean weight_decay"),
        ("scenario.optimizer_kwargs.eps=-1", "Invalid epsilon"),
        ("scenario.input_shapes.sequence_length=1", "no next token"),
        ("backend={torch_dtype:float16,autocast_enabled:true,autocast_dtype:float16}", "weights in float32"),
        ("backend.device_map={model:cpu,lm_head:disk}", "offloaded"),
    ],
)
def test_what_cannot_be_trained_is_refused(llama, overrides, words):
    with pytest.raises(Unsupported, match=words):
        train(f"backend.model={llama}", *overrides.split())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (own(trainees.blocks, frozen=3), "nothing to train"),
        (own(trainees.blocks, returns="detached"), "has no loss"),
        ((*own(trainees.timed), "scenario.gradient_checkpointing=true"), "no repeated block"),
        ((*own(trainees.timed), f"scenario.inputs={__file__}"), "makes its own inputs"),
    ],
)
def test_a_module_that_cannot_be_trained_is_refused(overrides, words):
    with pytest.raises(Unsupported, match=words):
        train(*overrides)
