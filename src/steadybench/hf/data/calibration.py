"""Real inputs for calibrating static quantization."""

from collections.abc import Iterator

from steadybench.config.dataset import DatasetConfig
from steadybench.core.errors import Unsupported
from steadybench.hf.data import splits
from steadybench.hf.data.examples import Examples, read_as
from steadybench.hf.models.source import Source
from steadybench.hf.tasks.inputs import Inputs
from steadybench.hf.tasks.registry import Task
from steadybench.measure.session import Session

_LONGEST = 512  # tokens; calibration holds every activation of a call


def batches(session: Session, source: Source, task: Task, dataset: DatasetConfig, count: int) -> Iterator[Inputs]:
    """`count` batches of one unpadded example. They are spread over the split, which may be sorted by label."""
    table = splits.read(session, dataset, read_as(source, task), "calibration_split")
    examples = Examples(session, source, task, table)
    if examples.tokens and examples.tokens.length > _LONGEST:
        examples.tokens.length, examples.tokens.stride = _LONGEST, 0
    rows = [index for index in range(len(table)) if task.name != "text-generation" or any(examples.texts(index))]
    wanted, made = min(count, len(rows)), 0
    for step in range(wanted):
        for piece in examples.pieces(rows[step * len(rows) // wanted])[:1]:
            made += 1
            yield {name: array[None] for name, array in piece.inputs.items()}
    if not made:
        raise Unsupported(f"{table.name} holds no text to calibrate on in {table.split}. Check the split.")
    if made < count:
        session.warn(
            "few_samples",
            f"{count} calibration samples were asked for, and {table.split} of {table.name} gave {made}. "
            "Use a larger split, or ask for fewer.",
        )
