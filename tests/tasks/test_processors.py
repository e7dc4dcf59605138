"""backend.processor and backend.processor_kwargs take effect, or are noted."""

import json

import pytest
import transformers
from support import zoo

from steadybench.core.errors import PointFailure, SteadybenchError, Unsupported

MANY = "scenario.input_shapes.batch_size=8"


def messages(scenario, code):
    return [notice["message"] for notice in scenario.session.warnings if notice["code"] == code]


def with_settings(folder, **settings):
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def test_no_tokenizer_is_loaded_where_there_is_none(live, tiny, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    scenario = live(tiny("BertModel"), "backend.processor_kwargs.mask_token=w3")
    assert scenario.finish()["resolved"]["processor"] is None
    assert "backend.processor_kwargs.mask_token does not apply" in messages(scenario, "not_applicable")[0]


def test_another_tokenizer_and_its_arguments_decide_the_tokens(live, tiny, tmp_path):
    options = ("backend.processor_kwargs.mask_token=w3", "backend.processor_kwargs.do_lower_case=false")
    scenario = live(tiny("BertModel"), f"backend.processor={zoo.save_tokenizer(tmp_path)}", *options, MANY)
    assert set(scenario.engine.workload.inputs["input_ids"].flat) == set(range(5, 25)) - {8}
    assert scenario.finish()["resolved"]["processor"] == str(tmp_path)
    assert [text.split()[0] for text in messages(scenario, "not_applicable")] == [options[1].partition("=")[0]]


def test_padding_side(live, tiny):
    options = ("backend.processor_kwargs.padding_side=left", "scenario.input_shapes.padding=0.5")
    assert live(tiny("BertModel"), *options).engine.workload.inputs["attention_mask"].tolist() == [[0] * 64 + [1] * 64]


@pytest.mark.parametrize(
    ("settings", "options", "size"),
    [
        ({"size": 40}, [], (40, 40)),
        ({"size": {"shortest_edge": 48}, "crop_size": {"height": 32, "width": 36}}, [], (32, 36)),
        ({"size": {"shortest_edge": 48}, "crop_size": 32}, ["backend.processor_kwargs.do_center_crop=false"], (48, 48)),
        ({"size": 40}, ["backend.processor_kwargs.size={height:20,width:24}"], (20, 24)),
    ],
)
def test_the_image_size_is_the_processors(live, tiny, tmp_path, settings, options, size):
    scenario = live(tiny("ResNetModel"), f"backend.processor={with_settings(tmp_path, **settings)}", *options)
    assert scenario.engine.workload.inputs["pixel_values"].shape[2:] == size
    assert not messages(scenario, "not_applicable")


def test_the_sampling_rate_is_the_processors(live, tmp_path):
    with_settings(zoo.save(tmp_path, "Wav2Vec2ForCTC"), sampling_rate=800)
    assert live(f"backend.model={tmp_path}").engine.workload.inputs["input_values"].shape == (1, 8000)


def test_a_processor_of_no_use_is_noted(live, tiny, tmp_path):
    scenario = live(tiny("ViTModel"), f"backend.processor={zoo.save_tokenizer(tmp_path)}")
    assert "backend.processor does not apply" in messages(scenario, "not_applicable")[0]


@pytest.mark.parametrize(("inside", "cause"), [("", "holds no tokenizer"), ("absent/x", "processor .* was not found")])
def test_a_processor_that_is_not_there(live, tiny, tmp_path, inside, cause):
    with pytest.raises(SteadybenchError, match=cause):
        live(tiny("BertModel"), f"backend.processor={tmp_path / inside}")


def test_a_broken_tokenizer_stops_a_run_only_if_it_was_asked_for(live, tmp_path):
    zoo.save_tokenizer(zoo.save(tmp_path, "BertModel"))
    (tmp_path / "tokenizer.json").write_text("{")
    assert "could not be loaded" in messages(live(f"backend.model={tmp_path}"), "no_tokenizer")[0]
    with pytest.raises(Unsupported, match=r"could not be loaded.*Check backend\.processor"):
        live(f"backend.model={tmp_path}", f"backend.processor={tmp_path}")


def test_broken_settings_are_named(live, tiny, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text("{")
    with pytest.raises(PointFailure, match=r"preprocessor_config\.json is not valid JSON"):
        live(tiny("ResNetModel"), f"backend.processor={tmp_path}")


def test_a_model_that_tiles_its_images_is_fed_by_its_own_processor(live, tiny, tmp_path):
    model = tiny("LlavaNextForConditionalGeneration")
    with pytest.raises(Unsupported, match=r"only by its processor.*backend\.processor"):
        live(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.save_tokenizer(tmp_path, words=93))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size=16, image_grid_pinpoints=[[16, 32], [32, 16]]
    )
    transformers.LlavaNextProcessor(
        images, tokenizer, patch_size=4, vision_feature_select_strategy="default", num_additional_image_tokens=1
    ).save_pretrained(tmp_path)
    scenario = live(model, f"backend.processor={tmp_path}", "scenario.new_tokens=3", MANY)
    assert scenario.engine.workload.inputs["pixel_values"].shape == (8, 3, 3, 16, 16)
    assert (scenario.first_call["new_tokens"], scenario.first_call["sequences"]) == (3, 8)
