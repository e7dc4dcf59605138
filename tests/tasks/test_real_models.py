"""Published checkpoints run with nothing set but their name."""

import pytest
from support import zoo
from support.commands import warning

BRIEF = ("scenario.warmup_runs=0", "scenario.iterations=1", "scenario.duration=0", "scenario.memory=false")
TEXT, IMAGE = {"sequence_length": 128}, {"height": 224, "width": 224}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "task", "shapes"),
    [
        slow("google-t5/t5-small", "text2text-generation", {"sequence_length": 32}),
        ("microsoft/resnet-50", "image-classification", IMAGE),
        slow("distilbert/distilgpt2", "text-generation", {"sequence_length": 32}),
        slow("google-bert/bert-base-uncased", "fill-mask", TEXT),
        slow("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", TEXT),
        slow("distilbert/distilbert-base-cased-distilled-squad", "question-answering", TEXT),
        slow("dslim/bert-base-NER", "token-classification", TEXT),
        slow("google/vit-base-patch16-224", "image-classification", IMAGE),
        slow("openai/whisper-tiny", "automatic-speech-recognition", {"audio_seconds": 30, "feature_size": 80}),
    ],
)
def test_only_the_name_is_needed(bench, name, task, shapes):
    result = bench(f"backend.model={name}", *BRIEF, "scenario.efficiency=false").ok
    effective = result["effective"]
    assert effective["task"] == task and shapes.items() <= effective["input_shapes"].items()
    assert result["config"]["backend"]["processor"] == name or task == "image-classification"
    for code in ("random_weights", "no_tokenizer", "not_finite", "token_count"):
        assert warning(result, code) == ""
    assert result["metrics"][f"{effective['method']}.latency"]["value"] > 0
    if effective["method"] == "generate":
        assert effective["new_tokens"] == 32 and result["metrics"]["generate.itl"]["count"] == 31


@pytest.mark.slow
def test_a_folder_runs_offline_with_an_empty_cache(command, tmp_path, monkeypatch):
    folder = zoo.save_tokenizer(zoo.save(tmp_path / "model", "BertForQuestionAnswering"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    result = command(f"backend.model={folder}", *BRIEF).ok
    assert result["effective"]["task"] == "question-answering"
    assert result["config"]["backend"]["processor"] == str(folder)
