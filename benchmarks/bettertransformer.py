"""How much faster BetterTransformer is than eager and sdpa attention. The three take turns, call by call."""

import argparse
import random
from contextlib import ExitStack
from statistics import median

from common import machine, ratio

from steadybench.compose.composer import Composer
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference

VARIANTS = {
    "eager": "backend.attn_implementation=eager",
    "sdpa": "backend.attn_implementation=sdpa",
    "fused": "backend.to_bettertransformer=true",
}


def start(stack, overrides):
    experiment = Composer().experiment(["scenario.warmup_runs=1", "scenario.memory=false", *overrides])
    if experiment.refusal:
        raise SystemExit(experiment.refusal)
    scenario = Inference(Session(experiment, owns_process=False))
    stack.enter_context(scenario.session.cleanup)
    scenario.start()
    return scenario


def compare(overrides, turns):
    with ExitStack() as stack:
        scenarios = {name: start(stack, [*overrides, option]) for name, option in VARIANTS.items()}
        times = {name: [] for name in scenarios}
        for _ in range(turns):
            for name in random.sample(list(scenarios), len(scenarios)):
                times[name].append(scenarios[name].loop.call()["latency"])
        real = scenarios["eager"].engine.workload.inputs["attention_mask"].astype(bool)
        expected, found = (scenarios[name].call().last_hidden_state.cpu()[real] for name in ("eager", "fused"))
        effective = scenarios["fused"].finish()["effective"]
        if not effective["bettertransformer"]:
            raise SystemExit(scenarios["fused"].session.warnings[-1]["message"])
    print(f"{effective['input_shapes']} on {effective['device']}: fused call {median(times['fused']):.3g} s")
    for name in ("eager", "sdpa"):
        ratios = [slow / fast for slow, fast in zip(times[name], times["fused"], strict=True)]
        print(f"  {name} ÷ fused: {ratio(ratios, 2)}")
    print(f"  largest difference from eager at an unpadded position: {(found - expected).abs().max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--padding", type=float, nargs="+", default=[0.5, 0.0])
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    print(f"{options.model}; {machine()}")
    for padding in options.padding:
        shapes = f"batch_size:{options.batch_size},sequence_length:{options.length},padding:{padding}"
        model = (f"backend.model={options.model}", "backend.task=feature-extraction")
        compare([*model, f"scenario.input_shapes={{{shapes}}}"], options.turns)


if __name__ == "__main__":
    main()
