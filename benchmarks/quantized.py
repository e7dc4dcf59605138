"""Scores and speed-ups of a model in PyTorch and in ONNX Runtime: float32, dynamic int8 and static int8.

It takes the steps of `bench tradeoff`, with the run file's defaults. `reviews` is the 300 model-labelled sentences of
examples/tradeoff. `xquad` and `wikigold` need --data, a folder with xquad.en.json and wikigold.conll.txt; they are
calibrated on their own first 50 examples, without the labels.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from common import machine, ratio

from steadybench.compose.overrides import overridden
from steadybench.config.experiment import Experiment
from steadybench.config.run_file import RunFile, shape_label
from steadybench.studies.bench import Bench
from steadybench.studies.tradeoff import Tradeoff, score, scores, speedups, time_in_turns
from steadybench.views.progress import Display

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "tradeoff"
SETS = {
    "reviews": {
        "model_name_or_path": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "task": "text-classification",
        "task_args": {"is_regression": False},
        "dataset": {"path": "reviews.csv", "eval_split": "train[:300]", "calibration_split": "train[300:]"},
        "calibration": {"method": "minmax", "num_calibration_samples": 100},
        "metrics": ["accuracy"],
    },
    "xquad": {
        "model_name_or_path": "distilbert/distilbert-base-cased-distilled-squad",
        "task": "question-answering",
        "dataset": {"path": "xquad.en.json", "calibration_split": "train[:50]"},
        "metrics": ["squad"],
        "batch_sizes": [1],
        "input_lengths": [384],
    },
    "wikigold": {
        "model_name_or_path": "dslim/bert-base-NER",
        "task": "token-classification",
        "dataset": {"path": "wikigold.conll.txt", "calibration_split": "train[:50]"},
        "metrics": ["seqeval"],
    },
}
SHARED = {
    "framework": "onnxruntime",
    "calibration": {"method": "minmax", "num_calibration_samples": 50},
    "time_benchmark_args": {"duration": 3, "warmup_runs": 2},
    "batch_sizes": [4],
}
VARIANTS = ("float32", "dynamic", "static")


def variants(dynamic, static):
    """The four experiments, from the two sides of each approach."""
    plain = Experiment.from_dict(dynamic["optimized"].asked | {"quantization": {}})
    return {
        "pytorch": dynamic["baseline"],
        "float32": plain,
        "dynamic": dynamic["optimized"],
        "static": static["optimized"],
    }


def checked(result):
    if not result.ok:
        raise SystemExit(result.error["message"])
    return result


def print_scores(experiments, wanted, bench):
    baseline = checked(score(experiments["pytorch"], [], bench))
    for name in wanted:
        result = checked(score(experiments[name], [], bench))
        for row in scores({"baseline": baseline, "optimized": result}):
            old, new, change, low, high = (
                100 * value for value in (row["baseline"], row["optimized"], row["difference"], *row["interval"])
            )
            print(
                f"{row['metric']} on {row['count']} examples: pytorch {old:.2f}, ONNX {name} {new:.2f}; "
                f"{change:+.2f} points (95% interval {low:+.2f} to {high:+.2f})",
                flush=True,
            )


def print_speedups(experiments, wanted, bench):
    pairs = [("pytorch", name) for name in wanted] + [("float32", "dynamic")] * ({"float32", "dynamic"} <= {*wanted})
    for names in pairs:
        results = time_in_turns({name: experiments[name] for name in names}, [], bench)
        slow, fast = map(checked, results.values())
        calls = " and ".join(f"{1000 * result.value('forward.latency'):.1f} ms" for result in (slow, fast))
        sizes = " and ".join(f"{result.value('memory.weights') / 2**20:.0f} MiB" for result in (slow, fast))
        print(f"  {' ÷ '.join(names)}: {ratio(speedups(slow, fast), 2)}; {calls}; {sizes}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="keys of the run file")
    parser.add_argument("--data", type=Path, default=EXAMPLES, metavar="DIR")
    parser.add_argument("--only", choices=["scores", "times"])
    parser.add_argument("--samples", type=int, help="score only the first examples")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_intermixed_args()
    data = SHARED | SETS[options.set] | {"max_eval_samples": options.samples}
    data["dataset"]["path"] = str(options.data / data["dataset"]["path"])
    if not Path(data["dataset"]["path"]).exists():
        parser.error(f"{data['dataset']['path']} does not exist. Give its folder as --data.")
    print(f"{data['model_name_or_path']}; {machine()}", flush=True)
    with tempfile.TemporaryDirectory() as folder, Bench(Display(sys.stderr, bars=False)) as bench:
        data = overridden(data | {"output_dir": folder}, options.overrides)
        dynamic, static = (Tradeoff(RunFile.from_dict(data | {"quantization_approach": a})) for a in VARIANTS[1:])
        if options.only != "times":
            print_scores(variants(dynamic.scoring, static.scoring), options.variants, bench)
        if options.only != "scores":
            for shape, *sides in zip(dynamic.run.shapes, dynamic.timing, static.timing, strict=True):
                print(f"{shape_label(shape)}; the sides take turns:")
                print_speedups(variants(*sides), options.variants, bench)


if __name__ == "__main__":
    main()
