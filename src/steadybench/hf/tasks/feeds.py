"""The user's own rows as the inputs of a transformers model, through its tokenizer or processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from steadybench.config.scenario import InferenceConfig, InputShapes
from steadybench.config.training import TrainingConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import chat
from steadybench.hf.data.batches import Feed
from steadybench.hf.data.examples import CALL_KEYS, Tokens
from steadybench.hf.data.rows import Rows
from steadybench.hf.models.source import Source
from steadybench.hf.tasks import text
from steadybench.hf.tasks.inputs import KEY, InputMaker, Inputs

_SHAPES = ("batch_size", "sequence_length", "decoder_sequence_length", "audio_seconds")  # the rows decide the others
_PAIRED = ("text-classification", "question-answering")
_NO_LIMIT = 10**9  # tokenizers that state none give a larger number
_CLIP_SECONDS = 30.0


def maker_for(source: Source, config: InferenceConfig, new_tokens: int) -> InputMaker:
    """Its random inputs show what the model takes, and give what no file holds, such as a decoder's tokens."""
    shapes = config.input_shapes
    for key in shapes.changed():
        if key not in _SHAPES:
            source.session.note(KEY + key, "scenario.inputs and the model's processor decide it")
    return InputMaker(source.session, source, InputShapes(**{key: vars(shapes)[key] for key in _SHAPES}), new_tokens)


class ModelFeed(Feed):
    def __init__(self, rows: Rows, maker: InputMaker, drawn: Inputs) -> None:
        super().__init__(rows)
        self.maker = maker
        self._drawn = drawn

    def _others(self, rows: int, *names: str) -> Inputs:
        return {name: self._drawn[name][:rows] for name in names if name in self._drawn}

    def _taken(self, made: Any) -> Inputs:
        return {name: np.ascontiguousarray(value.numpy()) for name, value in made.items() if self.maker.takes(name)}


class Texts(ModelFeed):
    unit, limit_key = "tokens", "sequence_length"

    def __init__(self, rows: Rows, maker: InputMaker, drawn: Inputs) -> None:
        super().__init__(rows, maker, drawn)
        source, processors = maker.source, maker.processors
        self.tokens = Tokens(processors, source, None)
        tokenizer = self.tokens.tokenizer
        # The model goes on from the end of a prompt, so that end is kept, and is the last thing in its row.
        is_prompt = source.task.generates and not maker.config.is_encoder_decoder
        self._side = processors.given("padding_side") or ("left" if is_prompt else tokenizer.padding_side)
        tokenizer.truncation_side = processors.given("truncation_side") or ("left" if is_prompt else "right")
        context = text.context(maker.config, "decoder" if is_prompt else "encoder")
        room = (context or _NO_LIMIT) - (maker.new_tokens if is_prompt else 0)
        usual = source.max_tokens or int(tokenizer.model_max_length)
        self.tokens.length = maker.asked("sequence_length") or min(room, usual)
        self.limit = self.tokens.length if self.tokens.length < _NO_LIMIT / 2 else None
        for key in maker.session.experiment.backend.processor_kwargs.keys() - {*CALL_KEYS}:
            processors.given(key)  # the tokenizer was made with them all
        self._pieces: list[Inputs] = []
        self.truncated = []
        for index in range(len(rows)):
            if rows.is_chat:  # the template writes the special tokens
                piece, was_cut = self.tokens.cut(self._rendered(index), add_special_tokens=False)
            else:
                piece, was_cut = self.tokens.cut(*rows.texts(index))
            if not 0 < len(piece.inputs["input_ids"]) <= self.tokens.length:
                raise Unsupported(
                    f"{rows.place(index)} gives no tokens that fit. Check the row, and {KEY}sequence_length."
                )
            self._pieces.append(piece.inputs)
            self.truncated += [index] * was_cut
        self.lengths = [len(piece["input_ids"]) for piece in self._pieces]

    def _rendered(self, index: int) -> str:
        tokenizer, source, messages = self.tokens.tokenizer, self.maker.source, self.rows.messages(index)
        if not tokenizer.chat_template:
            raise Unsupported(
                f"scenario.inputs holds chats, and {source.name} has no chat template. Use a model that was tuned for "
                "chat, name a tokenizer that has one with backend.processor, or give plain texts."
            )
        # In training, the answers are what is learnt.
        answers = source.task.generates and not isinstance(source.session.experiment.scenario, TrainingConfig)
        if answers and not (messages := chat.unanswered(messages)):
            raise Unsupported(f"{self.rows.place(index)} has nothing for the model to answer. Add a user's message.")
        try:
            options = {"tools": self.rows.tools(index), "add_generation_prompt": answers, "tokenize": False}
            return str(tokenizer.apply_chat_template(messages, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise Unsupported(
                f"{self.rows.place(index)}: the model's chat template refuses it ({str(error).rstrip('.')[:200]}). "
                "Correct the row."
            ) from None

    def collate(self, indices: Sequence[int]) -> Inputs:
        longest, pad = int(max(self.lengths[index] for index in indices)), text.pad_token(self.maker)
        first = self._pieces[indices[0]]
        batch = {name: np.full((len(indices), longest), pad * (name == "input_ids"), np.int64) for name in first}
        for row, index in enumerate(indices):
            for name, values in self._pieces[index].items():
                start = longest - len(values) if self._side == "left" else 0
                batch[name][row, start : start + len(values)] = values
        return batch | self._others(len(indices), "decoder_input_ids")

    def example(self, index: int) -> str:
        return str(self.tokens.tokenizer.decode(self._pieces[index]["input_ids"]))


class Images(ModelFeed):
    def __init__(self, rows: Rows, maker: InputMaker, drawn: Inputs) -> None:
        super().__init__(rows, maker, drawn)
        self._images = maker.processors.for_images()

    def collate(self, indices: Sequence[int]) -> Inputs:
        made = self._images(images=list(map(self.rows.image, indices)), return_tensors="pt")
        return self._taken(made) | self._others(len(indices), "input_ids", "attention_mask", "decoder_input_ids")


class Clips(ModelFeed):
    unit, limit_key = "seconds", "audio_seconds"

    def __init__(self, rows: Rows, maker: InputMaker, drawn: Inputs) -> None:
        super().__init__(rows, maker, drawn)
        self._extractor = maker.processors.whole("AutoFeatureExtractor")
        self._rate = self._extractor.sampling_rate
        if maker.config.model_type in ("whisper", "audio-spectrogram-transformer"):
            self.window = maker.shapes["audio_seconds"]
        self.limit = maker.asked("audio_seconds") or self.window or _CLIP_SECONDS
        clips = (self._clip(index) for index in range(len(rows)))
        sizes = [(len(samples) / self._rate, was_cut) for samples, was_cut in clips]
        self.lengths = [seconds for seconds, _ in sizes]
        self.truncated = [index for index, (_, was_cut) in enumerate(sizes) if was_cut]

    def _clip(self, index: int) -> tuple[Any, bool]:
        return self.rows.clip(index, self._rate, self.limit or _CLIP_SECONDS)

    def collate(self, indices: Sequence[int]) -> Inputs:
        clips, padding = [self._clip(index)[0] for index in indices], {} if self.window else {"padding": True}
        made = self._extractor(clips, sampling_rate=self._rate, return_tensors="pt", **padding)
        return self._taken(made) | self._others(len(indices), "decoder_input_ids")


def feed_for(maker: InputMaker, config: InferenceConfig) -> ModelFeed:
    session, task, drawn = maker.session, maker.source.task, maker.draw()
    generates, ids = bool(maker.new_tokens), drawn.get("input_ids")
    if drawn.keys() & {"input_values", "input_features"}:
        return Clips(Rows(session, config, "audio"), maker, drawn)
    if "pixel_values" in drawn and (ids is None or task.name == "image-to-text"):
        return Images(Rows(session, config, "image"), maker, drawn)
    # A language model that has placeholders for images is complete without them.
    if ids is None or ids.ndim != 2 or ("pixel_values" in drawn and "image_tokens" not in maker.shapes):
        raise Unsupported(
            f"scenario.inputs gives texts, pairs, chats, images or audio, and a row for {task.name} with this model "
            "holds more than one of those. Remove the key to measure it on random inputs."
        )
    return Texts(Rows(session, config, "text", generates, task.name in _PAIRED), maker, drawn)
