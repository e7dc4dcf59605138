"""Every task that has a loss is trained on labels that lower it."""

import pytest
from support import zoo
from support.trials import losses, train

from steadybench.config.tasks import TASKS
from steadybench.core.errors import Unsupported
from steadybench.hf.tasks.labels import _BY_AUTO_CLASS

COMMON = [
    *("GPT2LMHeadModel", "T5ForConditionalGeneration", "WhisperForConditionalGeneration", "Wav2Vec2ForCTC"),
    *(f"BertFor{head}" for head in ("MaskedLM", "TokenClassification", "QuestionAnswering", "MultipleChoice")),
    *("GPT2ForSequenceClassification", "ResNetForImageClassification", "Wav2Vec2ForSequenceClassification"),
    "LlavaForConditionalGeneration",
]
RARER = [
    *("DetrForObjectDetection", "VisionEncoderDecoderModel"),
    *(f"{name}ForConditionalGeneration" for name in ("Bart", "Speech2Text", "Blip", "Blip2", "Gemma3", "PaliGemma")),
    *("Idefics3ForConditionalGeneration", "Qwen2VLForConditionalGeneration", "GitForCausalLM", "Wav2Vec2BertForCTC"),
    *("BartForSequenceClassification", "T5ForQuestionAnswering", "ViTForImageClassification"),
    *("YolosForObjectDetection", "ASTForAudioClassification"),
]
BRIEF = ("scenario.input_shapes={batch_size:2,padding:0.2}", "scenario={learning_rate:0.003,iterations:6}")


def small(class_name):
    if class_name.startswith(("Detr", "ResNet")):
        return ["scenario.input_shapes={height:32,width:32}"]
    return ["scenario.input_shapes.audio_seconds=2"] * class_name.startswith("Wav2Vec2")


@pytest.mark.parametrize("class_name", [*COMMON, *(pytest.param(name, marks=pytest.mark.slow) for name in RARER)])
def test_the_loss_falls(tmp_path, class_name):
    result = train(f"backend.model={zoo.save(tmp_path, class_name)}", *BRIEF, *small(class_name))
    assert min(losses(result)[-3:]) < losses(result)[0] and not result.rank["training"]["failed"]
    assert ("train.token_throughput" in result.metrics) == ("input_ids" in result.engine.workload.inputs)


def test_only_a_bare_model_has_no_loss():
    lacking = {task.name for task in TASKS if task.auto_class.removeprefix("AutoModelFor") not in _BY_AUTO_CLASS}
    assert lacking == {"feature-extraction"}


@pytest.mark.parametrize(
    "changes", [{"num_labels": 1}, {"num_labels": 3, "problem_type": "multi_label_classification"}], ids=str
)
def test_a_classifier_gets_the_labels_of_its_problem(tmp_path, changes):
    result = train(f"backend.model={zoo.save(tmp_path, 'BertForSequenceClassification', **changes)}", *BRIEF)
    assert result.engine.workload.inputs["labels"].shape == (2, changes["num_labels"])
    assert losses(result)[-1] < losses(result)[0]


def test_checkpointing_that_a_model_lacks_is_refused(tmp_path):
    folder = zoo.save(tmp_path, "ResNetForImageClassification")
    with pytest.raises(Unsupported, match="transformers has none for ResNet"):
        train(f"backend.model={folder}", "scenario.gradient_checkpointing=true")
