"""Each kind of model is recognised from its files and runs, under every method that it has."""

import pytest
from support import zoo

from steadybench.config.schema import locate
from steadybench.config.tasks import TASKS, task_name
from steadybench.core.errors import ConfigError, Unsupported

ASR = "automatic-speech-recognition"
FORWARD_ONLY = {
    "BertForMaskedLM": "fill-mask",
    "BertForPreTraining": "fill-mask",
    "BertForSequenceClassification": "text-classification",
    "BartForSequenceClassification": "text-classification",
    "GPT2ForSequenceClassification": "text-classification",
    "LlamaForSequenceClassification": "text-classification",
    "BertForTokenClassification": "token-classification",
    "BertForQuestionAnswering": "question-answering",
    "T5ForQuestionAnswering": "question-answering",
    "BertForMultipleChoice": "multiple-choice",
    "ViTForImageClassification": "image-classification",
    "ResNetForImageClassification": "image-classification",
    "YolosForObjectDetection": "object-detection",
    "DetrForObjectDetection": "object-detection",
    "Wav2Vec2ForCTC": ASR,
    "Wav2Vec2BertForCTC": ASR,
    "Wav2Vec2ForSequenceClassification": "audio-classification",
    "ASTForAudioClassification": "audio-classification",
    **dict.fromkeys(
        ("BertModel", "T5Model", "T5EncoderModel", "Dinov2Model", "CLIPModel", "Wav2Vec2Model", "WhisperModel"),
        "feature-extraction",
    ),
}
GENERATING = {
    "GPT2LMHeadModel": "text-generation",
    "T5ForConditionalGeneration": "text2text-generation",
    "BartForConditionalGeneration": "text2text-generation",
    "WhisperForConditionalGeneration": ASR,
    "Speech2TextForConditionalGeneration": ASR,
    "VisionEncoderDecoderModel": "image-to-text",
    "BlipForConditionalGeneration": "image-to-text",
    "Blip2ForConditionalGeneration": "image-to-text",
    "GitForCausalLM": "image-to-text",
    "LlavaForConditionalGeneration": "image-text-to-text",
    "Gemma3ForConditionalGeneration": "image-text-to-text",
    "PaliGemmaForConditionalGeneration": "image-text-to-text",
    "Idefics3ForConditionalGeneration": "image-text-to-text",
    "Qwen2VLForConditionalGeneration": "image-text-to-text",
}
BATCH = ("scenario.input_shapes.batch_size=3", "scenario.input_shapes.padding=0.2")


def case(class_name, *rest):
    """The families that only vary a commoner one's inputs are left to the slow suite."""
    rarer = ("AST", "Blip2", "Gemma3", "Git", "Idefics3", "PaliGemma", "Qwen2", "Speech2Text", "Wav2Vec2Bert", "Yolos")
    return pytest.param(class_name, *rest, marks=[pytest.mark.slow] * class_name.startswith(rarer))


def codes(scenario):
    return {notice["code"] for notice in scenario.session.warnings}


def assert_generates(scenario, new_tokens, sequences):
    for call in (scenario.first_call, scenario.loop.call()):
        assert (call["new_tokens"], call["sequences"]) == (new_tokens, sequences)
        times = call["token_times"]
        assert len(times) == new_tokens and times == sorted(times) and times[-1] <= call["latency"]


def test_the_table_is_whole():
    assert {*FORWARD_ONLY.values(), *GENERATING.values()} == {task.name for task in TASKS}
    assert all(callable(locate(f"steadybench.hf.tasks.{task.inputs}")) for task in TASKS)


@pytest.mark.parametrize(("class_name", "task"), [case(*item) for item in (FORWARD_ONLY | GENERATING).items()])
def test_forward(live, tiny, class_name, task):
    scenario = live(tiny(class_name), "scenario.method=forward", *BATCH)
    assert len(scenario.call()[0]) == 3
    effective = scenario.finish()["effective"]
    assert effective["task"] == task
    assert effective["model_class"] == class_name.replace("ForPreTraining", "ForMaskedLM")
    assert not codes(scenario) & {"random_weights", "not_finite"}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("class_name", [case(name) for name in GENERATING])
def test_generate(live, tiny, class_name, beams):
    options = ("scenario.new_tokens=5", f"scenario.generate_kwargs.num_beams={beams}")
    scenario = live(tiny(class_name), *options, *BATCH)
    assert_generates(scenario, 5, 3)
    assert scenario.finish()["effective"]["new_tokens"] == 5


@pytest.mark.parametrize(
    ("class_name", "task"),
    [
        ("BlipForConditionalGeneration", "image-text-to-text"),
        case("Blip2ForConditionalGeneration", "image-text-to-text"),
        case("GitForCausalLM", "image-text-to-text"),
        ("LlavaForConditionalGeneration", "image-to-text"),
        case("Gemma3ForConditionalGeneration", "text-generation"),
    ],
)
def test_a_model_can_do_its_other_task(live, tiny, class_name, task):
    scenario = live(tiny(class_name), f"backend.task={task}", "scenario.new_tokens=4", *BATCH)
    assert_generates(scenario, 4, 3)
    assert ("sequence_length" in scenario.finish()["effective"]["input_shapes"]) == (task != "image-to-text")


@pytest.mark.parametrize(
    "setting", ["language=en", "return_timestamps=true", "return_dict_in_generate=true", "do_sample=true"]
)
def test_whisper_counts_only_new_tokens_whatever_its_prompt(live, tiny, setting):
    model = tiny("WhisperForConditionalGeneration")
    scenario = live(model, "scenario.new_tokens=7", f"scenario.generate_kwargs.{setting}")
    assert_generates(scenario, 7, 1)
    steps = []
    with scenario.engine.base.proj_out.register_forward_hook(lambda *_: steps.append(1)):
        scenario.call()
    assert len(steps) == 7 + (setting != "language=en")  # detecting the language takes a step
    scenario.finish()
    assert "not_finite" not in codes(scenario)


def test_speculative_tokens_are_counted(live, tiny):
    scenario = live(tiny("GPT2LMHeadModel"), "scenario.generate_kwargs.prompt_lookup_num_tokens=3")
    assert scenario.loop.call()["new_tokens"] == 32


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("translation_en_to_de", "text2text-generation"),
        ("summarization", "text2text-generation"),
        ("sentiment-analysis", "text-classification"),
        ("NER", "token-classification"),
        ("image-feature-extraction", "feature-extraction"),
        ("text_generation", "text-generation"),
    ],
)
def test_other_spellings(spelling, name):
    assert task_name(spelling) == name


def test_an_unknown_task_gets_the_nearest(live, tiny):
    with pytest.raises(ConfigError, match="Did you mean fill-mask"):
        live(tiny("BertModel"), "backend.task=fil-mask")


def test_a_missing_head_is_random_and_says_so(live, tiny):
    scenario = live(tiny("BertModel"), "backend.task=ner")
    assert type(scenario.engine.base).__name__ == "BertForTokenClassification"
    assert "random_weights" in codes(scenario)


@pytest.mark.parametrize(
    ("class_name", "task", "fitting"),
    [
        ("ViTForImageClassification", "text-generation", "feature-extraction, image-classification"),
        ("VisionEncoderDecoderModel", "image-text-to-text", "image-to-text"),
    ],
)
def test_a_task_that_does_not_fit_lists_those_that_do(live, tiny, class_name, task, fitting):
    with pytest.raises(Unsupported, match=f"does not fit .* one that fits: {fitting}\\.$"):
        live(tiny(class_name), f"backend.task={task}")


def test_a_task_that_does_not_generate_refuses_generate(live, tiny):
    with pytest.raises(Unsupported, match="Use forward or auto"):
        live(tiny("Wav2Vec2ForCTC"), "scenario.method=generate")


@pytest.mark.parametrize(
    ("class_name", "architectures", "task"),
    [
        ("LlamaForCausalLM", None, "text-generation"),
        ("LlamaForCausalLM", ["LLaMAForCausalLM"], "text-generation"),
        ("BartForConditionalGeneration", None, "text2text-generation"),
        ("WhisperForConditionalGeneration", None, ASR),
        ("BertModel", None, "feature-extraction"),
    ],
)
def test_a_config_with_no_current_class_name(live, tmp_path, class_name, architectures, task):
    zoo.edit_json(zoo.save(tmp_path, class_name) / "config.json", architectures=architectures)
    assert live(f"backend.model={tmp_path}", "scenario.new_tokens=2").engine.task.name == task


def test_an_unknown_head_asks_for_the_task(live, tiny):
    with pytest.raises(Unsupported, match=r"BertForNextSentencePrediction cannot be inferred.*fill-mask"):
        live(tiny("BertForNextSentencePrediction"))


def test_remote_code_is_inferred_from_its_auto_map(live, known):
    assert live(*known, "model.overrides.architectures=null").engine.task.name == "text-generation"
    with pytest.raises(Unsupported, match=r"one that fits: text-generation\.$"):
        live(*known, "backend.task=fill-mask")
