"""Files for `scenario.inputs`, and brief runs on them."""

from steadybench.hf.data.rows import Rows
from support import readers

BRIEF = {"iterations": 1, "duration": 0, "warmup_runs": 0, "memory": False, "efficiency": False}


def of_lengths(path, lengths):
    """A text on each line, which the tokenizer of `readers` makes so many tokens of."""
    texts = (" ".join(readers.WORDS[(row + n) % 14] for n in range(size - 2)) for row, size in enumerate(lengths))
    path.write_text("\n".join(texts))
    return path


def run(model, inputs, batch_size=1, backend=None, shapes=None, **keys):
    shapes = {"batch_size": batch_size, **(shapes or {})}
    return readers.run(model, BRIEF | {"inputs": str(inputs), "input_shapes": shapes, **keys}, backend=backend or {})


def calls(result):
    return result.trials[0]["ranks"][0]["calls"]


def read(path, kind="text", pairs=False, **keys):
    session = readers.session_for("unread", {"inputs": str(path), **keys})
    return Rows(session, session.experiment.scenario, kind, pairs=pairs)
