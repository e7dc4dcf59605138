"""The rows of `scenario.inputs` as one pass of batches, and the account of them that a result keeps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import median
from typing import Any

from steadybench.config.scenario import InferenceConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data.rows import Rows
from steadybench.hf.data.splits import digest
from steadybench.measure.engine import Arrays, Batch, Workload
from steadybench.measure.session import Progress

_MOST_BYTES = 2**31  # of all the batches, which are made before the model loads


class Feed(ABC):
    """How one kind of row becomes a model's inputs."""

    unit: str | None = None  # of `lengths`: `tokens` or `seconds`. None where rows have no length
    lengths: Sequence[float] = ()  # of each row, after any cut and without padding
    limit: float | None = None  # the length at which a row is cut
    limit_key = ""  # of `input_shapes`, which sets that
    window: float | None = None  # the length that every row is padded to, if not that of its batch's longest
    truncated: Sequence[int] = ()

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    @abstractmethod
    def collate(self, indices: Sequence[int]) -> Arrays:
        """The inputs of one call."""

    def example(self, index: int) -> str:
        """A row as the model is given it, for a user who asks to see it."""
        return self.rows.place(index)

    def workload(self, config: InferenceConfig, method: str, kwargs: dict[str, Any]) -> Workload:
        session, count = self.rows.session, len(self.rows)
        order, size = list(range(count)), min(count, config.input_shapes.batch_size)
        if size < config.input_shapes.batch_size:
            session.note(f"scenario.input_shapes.batch_size above {size}", "there are no more rows")
        if config.input_order == "sorted" and self.unit:
            order.sort(key=lambda index: -self.lengths[index])
        elif config.input_order == "sorted":
            session.note("scenario.input_order", "these rows have no length")
        groups = [order[start : start + size] for start in range(0, count, size)]
        batches: list[Batch] = []
        held: list[int] = []
        for group in groups:
            session.report(Progress("preparing the inputs", len(batches), len(groups)))
            tokens = sum(int(self.lengths[index]) for index in group) if self.unit == "tokens" else 0
            batches.append(Batch(self.collate(group), len(group), tokens))
            held.append(sum(array.nbytes for array in batches[-1].inputs.values()))
            # Where all rows are alike, the first batch tells.
            if (held[0] * count / size if self.window or not self.unit else sum(held)) > _MOST_BYTES:
                raise Unsupported(
                    f"The {count:,} rows of scenario.inputs would take more than the limit of {_MOST_BYTES // 2**30} "
                    "GiB as the model's inputs. Lower scenario.input_rows."
                )
        about = {"rows": count, "available": self.rows.available, "digest": digest(self.rows.contents())}
        about |= {"kind": "chat" if self.rows.is_chat else "pair" if self.rows.columns[1:] else self.rows.kind}
        about |= {"batches": len(groups), "order": config.input_order if self.unit else "file"}
        if self.unit:
            about |= self._about_lengths(groups)
            self._warn_of_cuts(config)
        if config.input_examples:
            about["examples"] = list(map(self.example, range(min(count, config.input_examples))))
        largest = batches[held.index(max(held))]
        return Workload(method, largest.inputs, kwargs, {"batch_size": size}, batches, about)

    def _about_lengths(self, groups: list[list[int]]) -> dict[str, Any]:
        lengths = self.lengths
        positions = sum(len(group) * (self.window or max(lengths[index] for index in group)) for group in groups)
        return {
            str(self.unit): round(sum(lengths), 3),
            "lengths": {"min": min(lengths), "median": median(lengths), "max": max(lengths)},
            "padding": round(1 - sum(lengths) / positions, 6),
            "truncated": len(self.truncated),
            "limit": self.limit,
        }

    def _warn_of_cuts(self, config: InferenceConfig) -> None:
        """A cut that the user asked for is only counted."""
        if self.truncated and not config.input_shapes.changed(self.limit_key):
            self.rows.session.warn(
                "truncated",
                f"{len(self.truncated):,} of {len(self.rows):,} rows were cut to {self.limit:g} {self.unit} (the "
                f"first: {self.rows.place(self.truncated[0])}). Split them, or choose the length to keep with "
                f"scenario.input_shapes.{self.limit_key}.",
            )
