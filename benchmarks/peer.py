"""optimum-benchmark 0.6.0. It needs transformers below 5, so it has an environment of its own."""

import subprocess
import sys
from pathlib import Path

ARGUMENTS = ["--config-dir=.", "--config-name=peer"]  # in a folder where CONFIG is peer.yaml
CONFIG = """\
defaults: [benchmark, {scenario: inference}, {launcher: process}, {backend: pytorch}, _self_]
name: peer
backend: {device: cpu, task: text-generation, library: transformers}
scenario:
  input_shapes: {batch_size: 1, sequence_length: 16}
  generate_kwargs: {max_new_tokens: 8, min_new_tokens: 8}
hydra: {job: {chdir: true}}  # without it, the peer measures the first point and skips the rest
"""


def add_argument(parser):
    default = Path(__file__).resolve().parents[1] / "build" / "peer"
    parser.add_argument("--peer", type=Path, default=default, help="its virtual environment, made if it is missing")


def program(venv):
    if not (venv / "bin" / "optimum-benchmark").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        packages = ["torch==2.13.0", "optimum-benchmark==0.6.0", "transformers==4.57.6"]
        subprocess.run([venv / "bin" / "pip", "install", "--quiet", *packages], check=True)
    return venv.resolve() / "bin" / "optimum-benchmark"
