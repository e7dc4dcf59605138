"""The tasks. Adding one is adding an entry to `TASKS`: the config's checks and the worker read the same table."""

from dataclasses import dataclass

from steadybench.core.errors import suggest


@dataclass(frozen=True)
class Task:
    """Entries may share a name, when one task has several kinds of head."""

    name: str  # the hub's
    auto_class: str  # the transformers class that picks the model's class
    inputs: str  # the function under hf.tasks that makes its inputs
    aliases: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()  # of names in `architectures` that transformers does not list
    generates: bool = False
    usual_for: tuple[str, ...] = ()  # where two tasks share a class, the model types that this one is inferred for
    not_for: tuple[str, ...] = ()  # model types that have the class, but cannot take the inputs


# A class that serves several tasks is inferred to be for the first of them.
TASKS = (
    Task(
        "image-to-text",
        "AutoModelForImageTextToText",
        "images.image_alone",
        aliases=("image-captioning",),
        generates=True,
        usual_for=("vision-encoder-decoder", "blip", "blip-2", "git", "pix2struct"),
    ),
    Task(
        "image-text-to-text",
        "AutoModelForImageTextToText",
        "images.image_and_text",
        generates=True,
        not_for=("vision-encoder-decoder", "pix2struct"),
    ),
    Task(
        "automatic-speech-recognition",
        "AutoModelForSpeechSeq2Seq",
        "audio.speech_to_text",
        aliases=("speech-recognition", "asr"),
        generates=True,
    ),
    Task("automatic-speech-recognition", "AutoModelForCTC", "audio.clips", endings=("ForCTC",)),
    Task(
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        "text.source_and_target",
        aliases=("text-to-text", "translation", "summarization", "seq2seq-lm"),
        endings=("ForConditionalGeneration", "WithLMHeadModel"),
        generates=True,
    ),
    Task(
        "text-generation",
        "AutoModelForCausalLM",
        "text.prompt",
        aliases=("conversational", "causal-lm"),
        endings=("ForCausalLM", "LMHeadModel"),
        generates=True,
    ),
    Task(
        "fill-mask",
        "AutoModelForMaskedLM",
        "text.tokens",
        aliases=("masked-lm",),
        endings=("ForMaskedLM", "ForPreTraining"),
    ),
    Task(
        "text-classification",
        "AutoModelForSequenceClassification",
        "text.to_classify",
        aliases=("sentiment-analysis", "zero-shot-classification", "text-ranking", "sequence-classification"),
        endings=("ForSequenceClassification",),
    ),
    Task(
        "token-classification",
        "AutoModelForTokenClassification",
        "text.tokens",
        aliases=("ner",),
        endings=("ForTokenClassification",),
    ),
    Task("question-answering", "AutoModelForQuestionAnswering", "text.tokens", endings=("ForQuestionAnswering",)),
    Task("multiple-choice", "AutoModelForMultipleChoice", "text.choices", endings=("ForMultipleChoice",)),
    Task(
        "image-classification", "AutoModelForImageClassification", "images.pixels", endings=("ForImageClassification",)
    ),
    Task("object-detection", "AutoModelForObjectDetection", "images.pixels", endings=("ForObjectDetection",)),
    Task("audio-classification", "AutoModelForAudioClassification", "audio.clips"),
    Task(
        "feature-extraction",
        "AutoModel",
        "backbones.whatever_it_takes",
        aliases=("image-feature-extraction", "sentence-similarity"),
        endings=("Model", "ForPreTraining"),
    ),
    Task("feature-extraction", "AutoModelForTextEncoding", "text.tokens"),  # an encoder saved without its decoder
)
# Those of diffusers, where the pipeline's class decides which it is.
PIPELINE_TASKS = ("text-to-image", "image-to-image", "inpainting", "unconditional-image-generation")


def task_name(value: str) -> str:
    """A task's name from any of its spellings."""
    spelled = value.lower().replace("_", "-")
    if spelled.startswith("translation-"):  # such as translation_en_to_de
        spelled = "translation"
    if spelled in PIPELINE_TASKS:
        return spelled
    for task in TASKS:
        if spelled in (task.name, *task.aliases):
            return task.name
    raise ValueError(suggest(value, sorted({*(task.name for task in TASKS), *PIPELINE_TASKS})))
