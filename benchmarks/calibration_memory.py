"""The peak memory of calibrating the SST-2 DistilBERT on 500 samples against 50, by each method.

Each is a fresh process that quantizes one ready export. The peak is taken over calibration alone, since reading and
writing the graph would hide it.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from pathlib import Path

from common import machine

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DATA = Path(__file__).resolve().parents[1] / "examples" / "tradeoff" / "reviews.csv"


def prepare(*overrides):
    """The peak in bytes while it calibrated, and the facts of the file that it made."""
    from steadybench.compose.composer import Composer
    from steadybench.engines.onnxruntime import quantize
    from steadybench.measure.meters import ResidentPeak
    from steadybench.measure.session import Session
    from steadybench.scenarios.inference import Inference

    calibrate, peaks = quantize.calibrate, [None]

    def watched(*arguments):
        meter = ResidentPeak(owns_process=False)
        meter.start()
        found = calibrate(*arguments)
        peaks.append(meter.stop())
        return found

    quantize.calibrate = watched
    scenario = Inference(Session(Composer().experiment(["backend=onnxruntime", f"backend.model={MODEL}", *overrides])))
    scenario._prepare()
    return peaks[-1], scenario.engine.artifact.facts


def in_a_process(*overrides):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(prepare, overrides)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["minmax", "percentile", "entropy"])
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STEADYBENCH_CACHE"] = cache
        in_a_process()
        # The file has 400 rows, so it is read twice.
        data = f"quantization.dataset={{path:{json.dumps(str(DATA))},calibration_split:'train+train'}}"
        for method in options.methods:
            peaks = []
            for count in (50, 500):
                how = f"quantization.calibration={{method:{method},num_calibration_samples:{count}}}"
                peak, facts = in_a_process("quantization=onnx_static", data, how)
                assert facts["calibration"]["samples"] == count
                peaks.append(peak / 2**20)
            few, many = peaks
            digest = facts["calibration"]["ranges"]
            print(f"{method}: {few:.0f} and {many:.0f} MiB; 500 ÷ 50 = {many / few:.2f}; ranges {digest}", flush=True)


if __name__ == "__main__":
    main()
