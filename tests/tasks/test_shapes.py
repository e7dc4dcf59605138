"""Every size reaches the inputs, is noted, or is refused with its cause."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import zoo

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks.inputs import row_lengths

WHISPER, LLAVA = "WhisperForConditionalGeneration", "LlavaForConditionalGeneration"
T5, BART = "T5ForConditionalGeneration", "BartForConditionalGeneration"


def shapes(**sizes):
    return [f"scenario.input_shapes.{key}={size}" for key, size in sizes.items()]


def notes(scenario):
    return "\n".join(notice["message"] for notice in scenario.session.warnings)


@pytest.mark.parametrize(
    ("class_name", "sizes", "name", "shape"),
    [
        ("BertModel", {"batch_size": 2, "sequence_length": 9}, "input_ids", (2, 9)),
        ("RobertaModel", {"sequence_length": 64}, "input_ids", (1, 64)),
        ("BertForMultipleChoice", {"num_choices": 3, "sequence_length": 9}, "input_ids", (1, 3, 9)),
        (T5, {"sequence_length": 600, "decoder_sequence_length": 4}, "decoder_input_ids", (1, 4)),
        (WHISPER, {"sequence_length": 6, "feature_size": 8, "nb_max_frames": 100}, "decoder_input_ids", (1, 6)),
        ("ResNetModel", {"height": 20, "width": 30}, "pixel_values", (1, 3, 20, 30)),
        ("Wav2Vec2ForCTC", {"audio_seconds": 0.5}, "input_values", (1, 8000)),
        ("Wav2Vec2BertForCTC", {"audio_seconds": 2}, "input_features", (1, 100, 8)),
        ("Speech2TextForConditionalGeneration", {"nb_max_frames": 30}, "input_features", (1, 30, 8)),
        (LLAVA, {"num_images": 2, "sequence_length": 5}, "input_ids", (1, 2 * 16 + 5)),
        ("Qwen2VLForConditionalGeneration", {"height": 8, "width": 12, "sequence_length": 5}, "input_ids", (1, 13)),
    ],
)
def test_a_size_takes_effect(live, tiny, class_name, sizes, name, shape):
    scenario = live(tiny(class_name), "scenario.method=forward", *shapes(**sizes))
    assert scenario.engine.workload.inputs[name].shape == shape
    assert sizes.items() <= scenario.finish()["effective"]["input_shapes"].items()
    assert "input_shapes" not in notes(scenario)


@pytest.mark.parametrize(
    ("class_name", "name", "shape"),
    [
        ("BertModel", "input_ids", (1, 128)),
        ("RobertaModel", "input_ids", (1, 64)),
        ("YolosForObjectDetection", "pixel_values", (1, 3, 16, 24)),
        ("ResNetModel", "pixel_values", (1, 3, 224, 224)),
        (WHISPER, "input_features", (1, 8, 100)),
    ],
)
def test_defaults_come_from_the_model(live, tiny, class_name, name, shape):
    assert live(tiny(class_name)).engine.workload.inputs[name].shape == shape


@pytest.mark.parametrize(
    ("class_name", "key", "size"),
    [
        ("BertModel", "height", 8),
        ("BertModel", "num_choices", 2),
        ("ViTModel", "sequence_length", 8),
        ("ViTModel", "padding", 0.5),
        (T5, "decoder_sequence_length", 8),
        (WHISPER, "audio_seconds", 0.5),
        (WHISPER, "padding", 0.5),
    ],
)
def test_a_size_that_does_not_apply_is_noted(live, tiny, class_name, key, size):
    scenario = live(tiny(class_name), "scenario.new_tokens=2", *shapes(**{key: size}))
    assert f"scenario.input_shapes.{key} does not apply" in notes(scenario)
    assert scenario.finish()["effective"]["input_shapes"].get(key) != size


@pytest.mark.parametrize(
    ("class_name", "options", "cause"),
    [
        ("BertModel", shapes(sequence_length=161), "context of 160"),
        ("RobertaModel", shapes(sequence_length=65), "context of 64"),
        ("LlamaForCausalLM", shapes(sequence_length=150), "new_tokens=32 is longer than the model's context of 160"),
        (LLAVA, shapes(sequence_length=120), "plus 16 image tokens"),
        (BART, ["scenario.new_tokens=48"], "at most 47"),
        (BART, ["scenario.method=forward", *shapes(decoder_sequence_length=49)], "context of 48"),
        (WHISPER, ["scenario.new_tokens=37"], "at most 36"),
        (WHISPER, shapes(audio_seconds=2), "exactly 1 seconds"),
        (WHISPER, shapes(feature_size=80), "takes only 8"),
        ("Wav2Vec2ForCTC", shapes(audio_seconds=0.01), "needs 800"),
        ("ViTModel", shapes(height=32), "16 × 16 pixels, not 32 × 16.*interpolate_pos_encoding"),
        ("ViTModel", shapes(num_channels=1), "takes only 3"),
        ("Dinov2Model", shapes(height=2, width=2), "cannot take scenario.input_shapes.height=2"),
        ("Qwen2VLForConditionalGeneration", shapes(height=10), "multiples of 4"),
    ],
)
def test_a_size_that_the_model_cannot_take_is_refused(live, tiny, class_name, options, cause):
    with pytest.raises(Unsupported, match=cause):
        live(tiny(class_name), *options)


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        (BART, ["scenario.new_tokens=47"]),
        (WHISPER, ["scenario.new_tokens=36", "scenario.generate_kwargs.language=en"]),
    ],
)
def test_the_most_that_a_refusal_offers_runs(live, tiny, class_name, options):
    assert live(tiny(class_name), *options).first_call["new_tokens"] == int(options[0][-2:])


def test_vit_takes_another_size_when_told_to_interpolate(live, tiny):
    told = "scenario.forward_kwargs.interpolate_pos_encoding=true"
    assert live(tiny("ViTModel"), told, *shapes(height=32, width=32)).call()[0].shape[1] == 8 * 8 + 1


def test_rope_scaling_lengthens_the_context(live, tiny):
    scaled = "model.overrides.rope_parameters={rope_type:linear,factor:2.0}"
    assert live(tiny("LlamaModel"), scaled, *shapes(sequence_length=320)).call()[0].shape[1] == 320


@given(st.integers(1, 40), st.integers(1, 300), st.floats(0, 0.999), st.integers(1, 20))
def test_row_lengths_meet_the_share(rows, length, share, shortest):
    shortest = min(shortest, length)
    lengths = row_lengths(rows, length, share, shortest)
    wanted = max((1 - share) * rows * length, rows * shortest)
    assert len(lengths) == rows and shortest <= lengths.min() and lengths.max() <= length
    assert abs(lengths.sum() - wanted) <= 0.5 + 1e-9
    if rows > 1 and wanted >= length + (rows - 1) * shortest:
        assert lengths[0] == length


@pytest.mark.parametrize(("class_name", "side"), [("BertModel", -1), (T5, -1), ("GPT2LMHeadModel", 0), (LLAVA, 0)])
def test_padding_is_ragged_and_on_the_side_that_the_task_needs(live, tiny, class_name, side):
    scenario = live(tiny(class_name), "scenario.new_tokens=2", *shapes(batch_size=4, sequence_length=64, padding=0.25))
    mask = scenario.engine.workload.inputs["attention_mask"]
    assert mask.mean() == 0.75 and scenario.finish()["effective"]["input_shapes"]["padding"] == 0.25
    assert mask[0].all() and len(set(mask.sum(axis=1))) == 4
    assert not mask[1:, side].any() and mask[:, -1 - side].all()


def test_audio_is_padded_with_silence(live, tiny):
    inputs = live(tiny("Wav2Vec2ForCTC"), *shapes(batch_size=4, audio_seconds=1, padding=0.5)).engine.workload.inputs
    assert inputs["attention_mask"].mean() == 0.5
    assert np.array_equal(inputs["input_values"] != 0, inputs["attention_mask"] == 1)


def test_padding_that_cannot_be_reached_warns(live, tiny):
    assert "50% is the nearest" in notes(live(tiny("BertModel"), *shapes(sequence_length=2, padding=0.9)))


def test_a_decoder_without_a_pad_token_classifies_each_row_by_its_last_real_token(live, tiny):
    scenario = live(tiny("LlamaForSequenceClassification"), *shapes(batch_size=3, padding=0.4))
    inputs = scenario.call.keywords
    alone = inputs["input_ids"][2:, : inputs["attention_mask"][2].sum()]
    assert np.allclose(scenario.call().logits[2], scenario.engine.model(alone).logits[0], atol=1e-5)


def test_prompts_hold_no_special_token(live, tmp_path):
    zoo.save(tmp_path, "LlamaForCausalLM", bos_token_id=6, eos_token_id=7)
    zoo.edit_json(tmp_path / "generation_config.json", eos_token_id=[7, 8])
    zoo.save_tokenizer(tmp_path)
    scenario = live(f"backend.model={tmp_path}", "scenario.method=forward", *shapes(batch_size=30))
    assert set(scenario.engine.workload.inputs["input_ids"].flat) == {5, *range(9, 25)}


def test_the_seed_decides_the_inputs(live, tiny):
    first, again, other = (
        json.dumps({name: array.tolist() for name, array in scenario.engine.workload.inputs.items()})
        for scenario in (live(tiny("CLIPModel"), f"backend.seed={seed}") for seed in (1, 1, 2))
    )
    assert first == again != other
