"""The command's totals on a file of mixed lengths against the truth, for a model that takes a set time a position."""

import random
import tempfile
from pathlib import Path

import transformers
from common import machine, run
from support.models import save_known
from support.readers import VOCABULARY
from support.workloads import of_lengths

import steadybench

CALL, POSITION, ROWS = 0.02, 0.001, 30  # seconds, seconds, rows


def main():
    draw = random.Random(0)
    lengths = [draw.choice([draw.randint(4, 20)] * 4 + [draw.randint(100, 250)]) for _ in range(ROWS)]
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        model = save_known(Path(scratch, "model"), prefill_seconds=CALL, position_seconds=POSITION)
        transformers.BertTokenizer(vocab={word: n for n, word in enumerate(VOCABULARY[:64])}).save_pretrained(model)
        path, out = of_lengths(Path(scratch, "rows.txt"), lengths), Path(scratch, "out")
        run(
            *("-m", f"backend.model={model}", "backend.model_kwargs.trust_remote_code=true", f"output_dir={out}"),
            *(f"scenario.inputs={path}", "scenario.input_shapes.batch_size=1,4", "scenario.input_order=file,sorted"),
            *("scenario.method=forward", "scenario.memory=false", "scenario.efficiency=false"),
        )
        for result in steadybench.load(out):
            about, size = result.effective["inputs"], result.effective["input_shapes"]["batch_size"]
            rows = sorted(lengths, reverse=True) if about["order"] == "sorted" else lengths
            batches = [rows[start : start + size] for start in range(0, ROWS, size)]
            seconds = sum(CALL + POSITION * len(batch) * max(batch) for batch in batches)
            print(
                f"batch {size}, {about['order']}: {about['rows']} of {ROWS} rows, {about['tokens']} of {sum(lengths)} "
                f"tokens; bench / truth = {result.value('forward.throughput') * seconds / ROWS:.4f} in rows/s and "
                f"{result.value('forward.token_throughput') * seconds / sum(lengths):.4f} in tokens/s"
            )


if __name__ == "__main__":
    main()
