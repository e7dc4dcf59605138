"""Inputs made of sound: a waveform or a spectrogram, whichever the model takes."""

from typing import Any

from steadybench.core.errors import Unsupported
from steadybench.hf.tasks import text
from steadybench.hf.tasks.inputs import KEY, Array, InputMaker, Inputs

_SECONDS = 10.0
_FEATURE_SIZES = ("feature_projection_input_dim", "num_mel_bins", "input_feat_per_channel", "feature_size")


def _sampling_rate(maker: InputMaker) -> int:
    rate = maker.processors.setting("sampling_rate") or 16000
    if not isinstance(rate, int) or rate < 1:
        raise Unsupported(f"The processor's sampling_rate={rate} is not valid. It must be a whole number of hertz.")
    return rate


def _with_padding(maker: InputMaker, name: str, values: Array, shortest: int) -> Inputs:
    """A batch with no padding gets no mask, as from the models' own processors."""
    if not (maker.takes("attention_mask") and maker.asked("padding")):
        return {name: values}
    mask = maker.mask(maker.rows, values.shape[1], shortest)
    values[mask == 0] = 0
    return {name: values, "attention_mask": mask}


def _waveform(maker: InputMaker, part: Any) -> Inputs:
    rate, seconds = _sampling_rate(maker), maker.asked("audio_seconds") or _SECONDS
    samples, shortest = round(seconds * rate), 1
    layers = zip(getattr(part, "conv_kernel", ()), getattr(part, "conv_stride", ()), strict=False)
    for kernel, stride in reversed(list(layers)):
        shortest = (shortest - 1) * stride + kernel
    if samples < shortest:
        raise Unsupported(
            f"{KEY}audio_seconds={seconds} gives {samples} samples, and the model needs {shortest} to make one frame. "
            "Lengthen it."
        )
    maker.shapes |= {"audio_seconds": samples / rate, "sampling_rate": rate}
    return _with_padding(maker, "input_values", maker.noise(maker.rows, samples), shortest)


def _frames(maker: InputMaker, part: Any, fixed: int | None) -> int:
    rate = _sampling_rate(maker)
    per_second = rate / (maker.processors.setting("hop_length") or rate / 100)
    if hasattr(part, "feature_projection_input_dim"):  # its frames are stacked in pairs
        per_second /= maker.processors.setting("stride") or 2
    seconds = maker.asked("audio_seconds")
    if fixed:
        frames = maker.fixed("nb_max_frames", fixed)
        window = f"this model takes clips of exactly {fixed / per_second:g} seconds"
        if seconds and round(seconds * per_second) > fixed:
            raise Unsupported(f"{KEY}audio_seconds={seconds:g} is too long: {window}. Remove the key.")
        if seconds and round(seconds * per_second) < fixed:
            maker.session.note(f"{KEY}audio_seconds", f"{window}, and a shorter one is filled with silence")
    else:
        frames = maker.asked("nb_max_frames") or max(1, round((seconds or _SECONDS) * per_second))
        if seconds and maker.asked("nb_max_frames") not in (None, round(seconds * per_second)):
            raise Unsupported(f"{KEY}audio_seconds and nb_max_frames give different lengths. Keep one.")
    maker.shapes |= {"audio_seconds": frames / per_second, "nb_max_frames": frames}
    return frames


def clips(maker: InputMaker) -> Inputs:
    part = maker.part("encoder", "encoder_config", "audio_config")
    size = next(filter(None, (getattr(part, name, None) for name in _FEATURE_SIZES)), None)
    if hasattr(part, "conv_kernel") or not (size or maker.takes("input_features")):
        return _waveform(maker, part)
    size = maker.fixed("feature_size", size or maker.processors.setting("feature_size") or 80)
    if part.model_type == "whisper":
        frames = _frames(maker, part, 2 * part.max_source_positions)
        return {"input_features": maker.noise(maker.rows, size, frames)}
    if part.model_type == "audio-spectrogram-transformer":
        return {"input_values": maker.noise(maker.rows, _frames(maker, part, part.max_length), size)}
    frames = _frames(maker, part, None)
    return _with_padding(maker, "input_features", maker.noise(maker.rows, frames, size), min(frames, 8))


def speech_to_text(maker: InputMaker) -> Inputs:
    if not maker.config.is_encoder_decoder:
        raise Unsupported(
            f"A {maker.config.model_type} model takes its audio inside a text prompt, and such inputs cannot be made. "
            "Speech recognition runs encoder-decoder and CTC models."
        )
    # Whisper's decoder starts from a start token, a language and a task if it knows several, and a timestamp switch.
    settings = maker.source.generation_settings
    start_tokens = 1 + 2 * ("lang_to_id" in settings) + ("no_timestamps_token_id" in settings)
    return clips(maker) | text.target(maker, start_tokens)
