"""Where real examples come from."""

from dataclasses import dataclass
from typing import ClassVar

from steadybench.config.schema import Section, option


@dataclass(kw_only=True)
class DataKeys(Section):
    """The columns that hold the model's input."""

    prefix: ClassVar[str] = "scenario.dataset.data_keys."

    primary: str | None = option(None, "The text, the words, the question or the image.")
    secondary: str | None = option(None, "The second text of a pair, or the context of a question.")


@dataclass(kw_only=True)
class DatasetConfig(Section):
    """A data set, as `datasets.load_dataset` names it."""

    prefix: ClassVar[str] = "scenario.dataset."

    path: str | None = option(None, "A hub name, a folder or one file.")
    name: str | None = option(None, "The subset, for a data set that has several.")
    eval_split: str | None = option(None, "The split to score. One file is `train`; `train[:200]` is a slice.")
    calibration_split: str | None = option(None, "The split that static quantization is calibrated on.")
    data_keys: DataKeys = option(DataKeys, "The input columns; see below.")
    ref_keys: list[str] | None = option(None, "The label columns.")
