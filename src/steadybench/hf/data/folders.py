"""The splits of a folder of text files or of images."""

import os
import re
from collections.abc import Callable
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from steadybench.config.dataset import TABLE_SUFFIXES, DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import files
from steadybench.hf.data.table import Part

Splits = dict[str, Callable[[], list[Part]]]

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_name(word: str) -> str | None:
    return _SPLIT_WORDS.get(word.lower())


def contents(folder: Path) -> list[Path]:
    """Every file below it that is not hidden, in a fixed order."""
    found = []
    for parent, children, names in os.walk(folder, followlinks=True):
        children[:] = [name for name in children if not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _images(folder: Path, dataset: DatasetConfig, task: str) -> list[Part]:
    """Listed in a metadata file, or else with a folder for each label."""
    everything = contents(folder)
    images = [path for path in everything if path.suffix.lower() in _IMAGE_SUFFIXES]
    if listings := [path for path in everything if path.name in ("metadata.csv", "metadata.jsonl")]:
        parts = [files.read(path, dataset, task) for path in listings]
        if (unlisted := len(images) - sum(part.size for part in parts)) > 0:
            parts[0].skipped.append(f"images that it does not list ({unlisted})")
        return parts
    by_label: dict[str | None, list[dict[str, str | None]]] = {}
    for path in images:
        label = path.relative_to(folder).parts[0] if path.parent != folder else None
        by_label.setdefault(label, []).append({"image": str(path.absolute()), "label": label})
    if None in by_label and len(by_label) > 1:
        raise Unsupported(f"{by_label[None][0]['image']} has no label. Move it into its label's folder, or remove it.")
    # The labels take turns, so that a slice holds them all.
    part = Part.of(folder, list(filter(None, chain(*zip_longest(*by_label.values())))))
    if others := sorted(set(everything) - set(images)):
        part.skipped.append(f"files that are not images ({len(others)}, such as {others[0].name})")
    return [part]


def _texts(paths: list[Path], others: list[Path], dataset: DatasetConfig, task: str) -> list[Part]:
    parts = [files.read(path, dataset, task) for path in paths]
    if others:
        parts[0].skipped.append(f"files beside it that are named after no split ({others[0].name})")
    return parts


def splits(folder: Path, dataset: DatasetConfig, task: str) -> Splits | None:
    """None for a folder that is the `datasets` library's to read."""
    everything = contents(folder)
    card = folder / "README.md"
    has_card = card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.M)
    if has_card or any(path.suffix in (".parquet", ".arrow") for path in everything):
        return None
    if task == "image-classification" and any(path.suffix.lower() in _IMAGE_SUFFIXES for path in everything):
        children = sorted({path.relative_to(folder).parts[0] for path in everything if path.parent != folder})
        roots = {split_name(name) or "": folder / name for name in children}
        if "" in roots or not roots:
            roots = {"train": folder}
        return {name: partial(_images, root, dataset, task) for name, root in roots.items()}
    by_split: dict[str | None, list[Path]] = {}
    for path in everything:
        if path.suffix.lower() in TABLE_SUFFIXES and path.stem.upper() not in ("README", "LICENSE"):
            words = re.findall("[A-Za-z]+", str(path.relative_to(folder)))
            by_split.setdefault(next(filter(None, map(split_name, words)), None), []).append(path)
    others = by_split.pop(None, [])
    if not by_split:
        if not others:
            raise Unsupported(f"The folder {folder} holds no data for {task}. Check {dataset.prefix}path.")
        by_split, others = {"train": others}, []
    return {str(name): partial(_texts, paths, others, dataset, task) for name, paths in by_split.items()}
