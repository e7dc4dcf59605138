"""A data set's config → the rows of one split."""

from functools import partial
from pathlib import Path

from steadybench.config.dataset import DatasetConfig, slices
from steadybench.core.errors import Unsupported, suggest
from steadybench.hf.data import files, folders, library
from steadybench.hf.data.table import Part, Table
from steadybench.measure.session import Progress, Session


def _available(session: Session, dataset: DatasetConfig, task: str) -> folders.Splits:
    path, own = Path(dataset.path or ""), None
    if path.is_dir():
        own = folders.splits(path, dataset, task)
    elif path.exists() and path.suffix.lower() != ".parquet":
        own = {"train": lambda: [files.read(path, dataset, task)]}
    unused = {
        "revision": path.exists() and "the data is not on the hub",
        "name": (own or path.is_file()) and "this data has no subsets",
        "encoding": not own and "the datasets library reads this data",
        "delimiter": not own and "the datasets library reads this data",
    }
    for key in dataset.changed(*unused):
        if unused[key]:
            session.note(dataset.prefix + key, str(unused[key]))
    if own:
        return own
    loaded = library.load(dataset)
    return {
        name: partial(library.parts, str(path) if len(loaded) == 1 else f"{dataset.path} ({name})", split)
        for name, split in loaded.items()
    }


def read(session: Session, dataset: DatasetConfig, task: str, key: str = "eval_split") -> Table:
    """The rows of the split under the config's `key`. What a file holds besides rows is reported."""
    dataset.require_present()
    session.report(Progress("reading the data"))
    available = _available(session, dataset, task)
    usual = [name for name in ("validation", "test") if name in available] if key == "eval_split" else []
    asked = getattr(dataset, key) or next(iter(available if len(available) == 1 else usual), None)
    if not asked:
        raise Unsupported(f"Set {dataset.prefix}{key}. {suggest('', available, 'splits')}")
    opened: dict[str, list[Part]] = {}
    rows = []
    for term in slices(asked):
        name = term.split if term.split in available else folders.split_name(term.split)
        if name is None or name not in available:
            raise Unsupported(
                f"{dataset.prefix}{key}={asked}, but {dataset.path} has no split {term.split}. "
                f"{suggest(term.split, available, 'splits')}"
            )
        opened[name] = opened.get(name) or available[name]()
        whole = [(part, row) for part in opened[name] for row in range(part.size)]
        rows += whole[term.of(len(whole))]
    parts = [part for split in opened.values() for part in split]
    if not rows:
        total = sum(part.size for part in parts)
        raise Unsupported(
            f"{dataset.path} has no rows in {asked} ({total} in all). Check it and {dataset.prefix}{key}."
        )
    for part in parts:
        if part.skipped:
            session.warn("rows_skipped", f"Not read as rows of {part.name}: {'; '.join(part.skipped)}.")
    return Table(str(dataset.path), asked, dataset.prefix, parts, rows)
