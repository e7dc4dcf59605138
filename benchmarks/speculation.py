"""Speculative against plain greedy decoding on the same prompts: whether the tokens are the same, and the gain.

Both models are alive in one process, and take each prompt one after the other, in alternating order.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path

from common import machine, ratio

from steadybench.analysis.metrics import compute
from steadybench.compose.composer import Composer
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference

SHARED = (
    "backend.model=HuggingFaceTB/SmolLM2-135M-Instruct",
    "backend.torch_dtype=float32",
    f"scenario.inputs={Path(__file__).resolve().parents[1] / 'examples' / 'repeat.jsonl'}",
    *("scenario.stop=natural", "scenario.new_tokens=48", "scenario.warmup_runs=0", "scenario.memory=false"),
)


def started(stack, *overrides):
    """A scenario, and the list that gets the tokens of each of its calls."""
    experiment = Composer().experiment([*SHARED, *overrides])
    if experiment.refusal:
        raise SystemExit(experiment.refusal)
    session = Session(experiment, owns_process=False)
    stack.enter_context(session.cleanup)
    scenario, made = Inference(session), []
    scenario.start()
    count = scenario.engine.count
    scenario.engine.count = lambda output: made.append(output.tolist()) or count(output)
    return scenario, made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for both sides")
    parser.add_argument("--way", default="backend.prompt_lookup=true", help="or backend.draft_model=NAME")
    parser.add_argument("--passes", type=int, default=4)
    options = parser.parse_intermixed_args()
    with ExitStack() as stack:
        (plain, expected), (fast, made) = (started(stack, *options.overrides, *way) for way in ([], [options.way]))
        rows, gains = range(plain.loop.batches), []
        for number in range(options.passes):
            for row in rows:
                for side in (plain, fast) if (number + row) % 2 else (fast, plain):
                    side.calls.append(side.loop.call(row))
            before, after = (sum(call["latency"] for call in side.calls[-len(rows) :]) for side in (plain, fast))
            gains.append(before / after)
        old, new = (compute([[side.finish()]]) for side in (plain, fast))
    print(f"{plain.session.experiment.backend.model} with {options.way}; {machine()}")
    print(f"The tokens are plain greedy's in {sum(map(list.__eq__, expected, made))} of {len(made)} calls")
    print(f"Time of a pass over the {len(rows)} prompts, plain ÷ speculative: {ratio(gains, 2)}")
    for name in ("generate.throughput", "generate.ttft", "generate.itl"):
        print(f"{name}: {old[name]['value']:.3g} → {new[name]['value']:.3g} {new[name]['unit']}")
    rate, step = (new[f"speculation.{name}"]["value"] for name in ("acceptance_rate", "tokens_per_step"))
    print(f"{rate:.0%} of the proposed tokens were accepted, and a step gave {step:.1f} tokens")


if __name__ == "__main__":
    main()
