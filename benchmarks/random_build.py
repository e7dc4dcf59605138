"""How much faster a model is built with random weights here than by transformers' default initialisation."""

import argparse
import copy
import random
import time
from statistics import median

import torch
import transformers
from common import machine, ratio

from steadybench.compose.composer import Composer
from steadybench.config.schema import locate
from steadybench.hf.models import census
from steadybench.measure.session import Session


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["model=llama_3_2_1b"], help="they choose the model")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    experiment = Composer().experiment([*options.overrides, "backend.no_weights=true"])
    if experiment.refusal:
        raise SystemExit(experiment.refusal)
    source = locate(experiment.model.implementation)(Session(experiment, owns_process=False))
    model_class = source.model_class("AutoModelForCausalLM")
    builders = {
        "steadybench": lambda dtype: source.instantiate(model_class, dtype=dtype),
        "transformers": lambda dtype: transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), dtype=dtype
        ),
    }
    print(f"{source.name}; {machine()}")
    for dtype in options.dtype:
        times, sizes = {name: [] for name in builders}, set()
        for _ in range(options.turns):
            for name in random.sample(list(builders), len(builders)):
                start = time.perf_counter()
                model = builders[name](getattr(torch, dtype))
                times[name].append(time.perf_counter() - start)
                sizes.add((census.parameter_count(model), census.weight_bytes(model)))
                del model
        if len(sizes) > 1:
            raise SystemExit(f"The two models differ in parameters or bytes: {sizes}")
        seconds = ", ".join(f"{name} {median(each):.3g} s" for name, each in times.items())
        ratios = [slow / fast for slow, fast in zip(times["transformers"], times["steadybench"], strict=True)]
        print(f"{dtype}, {sizes.pop()[0]:,} parameters: {seconds}\n  transformers ÷ steadybench: {ratio(ratios, 1)}")


if __name__ == "__main__":
    main()
