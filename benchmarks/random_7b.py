"""The peak memory of the 7B Llama as it is built with random weights in nf4, and generates."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from common import BENCH, machine

GIB = 2**30
BRIEF = ("new_tokens=4", "input_shapes.sequence_length=8", "warmup_runs=0", "iterations=1", "duration=0")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as model.num_hidden_layers=2, for a quick look")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scenario = [f"scenario.{setting}" for setting in (*BRIEF, "efficiency=false")]
        command = [BENCH, "model=llama", "quantization=bnb_nf4", "backend.device=cpu", *scenario, *options.overrides]
        subprocess.run([*command, f"output_dir={folder}"], check=True)
        result = json.loads(next(Path(folder).rglob("result.json")).read_text())
    effective, metrics = result["effective"], result["metrics"]
    peak, weights = (metrics[f"memory.{name}"]["value"] / GIB for name in ("peak", "weights"))
    whole = effective["parameters"] * 2 / GIB
    print(f"\n{machine()}")
    print(f"{effective['parameters']:,} parameters, {effective['new_tokens']} tokens generated")
    print(f"weights {weights:.2f} GiB in {effective['quantization']}; they would take {whole:.2f} GiB in 16 bits")
    print(f"peak of the worker, load included: {peak:.2f} GiB, or {peak / whole:.2f} of the 16-bit weights")


if __name__ == "__main__":
    main()
