"""What the `datasets` library reads: hub names, Parquet, folders with a card, and what it saved itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import Unsupported, missing_package
from steadybench.hf.data.table import Part


@contextmanager
def _quiet(datasets: Any) -> Iterator[None]:
    was_on = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if was_on:
            datasets.enable_progress_bars()


def _load(datasets: Any, dataset: DatasetConfig) -> Any:
    path = Path(dataset.path or "")
    if path.is_file():
        return datasets.Dataset.from_parquet(str(path))
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return datasets.load_from_disk(str(path))
    if path.is_dir():  # a bare name, such as csv or text, would mean one of the library's readers
        return datasets.load_dataset(str(path.absolute()), dataset.name)
    return datasets.load_dataset(dataset.path, dataset.name, revision=dataset.revision)


def load(dataset: DatasetConfig) -> dict[str, Any]:
    """The library's data sets, by split."""
    try:
        import datasets
    except ImportError:
        raise missing_package(f"{dataset.prefix}path={dataset.path}", "datasets", "evaluation") from None
    try:
        with _quiet(datasets):
            loaded = _load(datasets, dataset)
    except MemoryError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        step = f"Check the files, and {dataset.prefix}name if there are subsets"
        if not os.path.exists(dataset.path or ""):
            step = (
                f"There is no such file or folder, so it was taken as a hub name. Check it, {dataset.prefix}name and "
                "the connection; for private or gated data, log in with `hf auth login`"
            )
        raise Unsupported(f"The data set {dataset.path} could not be loaded: {cause}. {step}.") from error
    return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}


def parts(name: str, split: Any) -> list[Part]:
    import datasets

    classes = {}
    for column, feature in split.features.items():
        if isinstance(feature, datasets.Image):
            split = split.cast_column(column, datasets.Image(decode=False))
        elif names := getattr(getattr(feature, "feature", feature), "names", None):
            classes[column] = list(names)
    return [Part(name, {column: split[column] for column in split.column_names}, len(split), classes=classes)]
