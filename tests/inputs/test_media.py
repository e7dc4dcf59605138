"""Calls on the user's own images and audio."""

import numpy as np
import pytest
import transformers
from PIL import Image
from support import readers, workloads
from support.readers import said
from support.workloads import calls, read

from steadybench.core.errors import Unsupported

SECONDS = [1.0, 0.5, 2.0]


@pytest.fixture
def pictures(tmp_path):
    folder = tmp_path / "pictures"
    (folder / "inner").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), dtype=np.uint8)
    for name, mode, size in (("a.png", "RGBA", (80, 60)), ("b.JPG", "L", (40, 90)), ("inner/c.webp", "RGB", (50, 50))):
        Image.fromarray(noise).convert(mode).resize(size).save(folder / name)
    return folder


@pytest.fixture
def clips(tmp_path):
    """A tone of 440 Hz, in several formats, rates and numbers of channels."""
    soundfile = pytest.importorskip("soundfile")
    (folder := tmp_path / "clips").mkdir()
    for name, rate, channels, seconds in zip(
        ("a.wav", "b.flac", "c.wav"), (44100, 16000, 8000), (2, 1, 1), SECONDS, strict=True
    ):
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)
        soundfile.write(folder / name, np.tile(tone[:, None], channels), rate)
    return folder


def test_images_are_what_the_models_processor_makes_of_them(live, pictures, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}'
    )
    (pictures / "notes.md").touch()
    keys = (f"scenario.inputs={pictures}", "scenario.input_shapes.batch_size=2")
    scenario = live(f"backend.model={tmp_path / 'model'}", *keys)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "model")
    truth = processor(Image.open(pictures / "inner/c.webp"), return_tensors="pt")["pixel_values"]
    assert np.array_equal(scenario.engine.workload.batches[1].inputs["pixel_values"], truth)
    assert [call["rows"] for call in scenario.turn(1)] == [2, 1]
    assert "notes.md" in said(scenario.session, "rows_skipped")

    listing = readers.write(pictures / "list.csv", [{"image": "a.png"}])
    subject = live(f"backend.model={tmp_path / 'model'}", f"scenario.inputs={listing}").engine.subject
    before = subject.identity()
    Image.new("RGB", (40, 40)).save(pictures / "a.png")
    assert subject.identity()["data_files"] != before["data_files"]


def test_a_table_lists_files_and_a_bad_one_is_named(pictures, encoder):
    listing = readers.write(pictures / "metadata.csv", [{"file_name": "b.JPG"}, {"file_name": "gone.png"}])
    rows = read(listing, "image")
    assert rows.image(0).size == (40, 90)
    with pytest.raises(Unsupported, match="line 3: the file cannot be read"):
        rows.image(1)
    (pictures / "a.png").write_bytes((pictures / "a.png").read_bytes()[:200])
    with pytest.raises(Unsupported, match=r"a\.png cannot be read as an image"):
        read(pictures, "image").image(0)
    with pytest.raises(Unsupported, match="holds no audio files"):
        read(pictures, "audio")
    with pytest.raises(Unsupported, match="This model reads text"):
        workloads.run(encoder, pictures)


def test_audio_reaches_the_models_rate_in_one_channel(clips):
    rows = read(clips, "audio")
    for index, seconds in enumerate(SECONDS):
        samples, was_cut = rows.clip(index, 16000, 1.5)
        assert (len(samples), was_cut) == (16000 * min(seconds, 1.5), seconds > 1.5)
        assert np.abs(np.fft.rfft(samples)).argmax() / min(seconds, 1.5) == 440
    (clips / "a.wav").write_text("no sound")
    with pytest.raises(Unsupported, match=r"a\.wav cannot be read as audio"):
        rows.clip(0, 16000, 1)


@pytest.fixture
def listener(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=16)
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_an_export_takes_clips_of_one_length(bench, listener, clips):
    words = (f"backend.model={listener}", "backend=onnxruntime", f"scenario.inputs={clips}", "scenario.duration=0")
    assert "scenario.input_shapes.audio_seconds=0.5" in bench(*words).err
    assert bench(*words, "scenario.input_shapes.audio_seconds=0.5").ok["effective"]["inputs"]["seconds"] == 1.5


def test_clips_are_padded_to_the_longest_of_their_batch(listener, clips):
    about = workloads.run(listener, clips, 2, input_order="sorted").effective["inputs"]
    assert (about["seconds"], about["padding"]) == (3.5, pytest.approx(1 - 3.5 / 4.5, abs=1e-6))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["pytorch", "onnxruntime"])
def test_resnet_runs_on_a_folder_of_images(bench, pictures, backend):
    keys = ("scenario.input_shapes.batch_size=2", "scenario.drift=true", "scenario.efficiency=false")
    brief = ("scenario.duration=0", "scenario.iterations=1")
    run = bench("backend.model=microsoft/resnet-50", f"backend={backend}", f"scenario.inputs={pictures}", *keys, *brief)
    assert [call["rows"] for call in run.ok["trials"][0]["ranks"][0]["calls"]] == [2, 1]
    assert [run.ok["metrics"]["quality.agreement"][key] for key in ("value", "count")] == [1, 3]


@pytest.mark.slow
def test_whisper_runs_on_audio_files(clips):
    result = workloads.run("openai/whisper-tiny", clips, 2, new_tokens=4, drift=True)
    about = result.effective["inputs"]
    assert (about["rows"], about["seconds"], about["padding"]) == (3, 3.5, pytest.approx(1 - 3.5 / 90, abs=1e-6))
    assert [(call["sequences"], call["new_tokens"]) for call in calls(result)] == [(2, 4), (1, 4)]
    assert result.value("quality.agreement") == 1 and not said(result, "drift_on_noise")
