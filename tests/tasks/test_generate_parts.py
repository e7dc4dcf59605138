"""Options reach the parts that generate calls without going through the model's own `forward`."""

import re

import pytest
import torch
from support.started import effective, said

from steadybench.core.errors import Unsupported

BLIP, BLIP2, LLAVA = (f"{name}ForConditionalGeneration" for name in ("Blip", "Blip2", "Llava"))
BRIEF = "scenario.new_tokens=2"


@pytest.mark.parametrize("class_name", [BLIP, pytest.param(BLIP2, marks=pytest.mark.slow)])
def test_the_output_and_the_cache_are_those_of_the_text_decoder(live, tiny, class_name):
    found = effective(live(tiny(class_name), BRIEF, "backend.torch_dtype=bfloat16"))
    assert (found["output_dtype"], found["cache"]) == ("bfloat16", "dynamic")


@pytest.mark.slow
def test_a_static_cache_reaches_the_text_decoder_or_is_refused(live, tiny):
    scenario = live(tiny(BLIP2), BRIEF, "backend.cache_implementation=static")
    assert effective(scenario)["cache"] == "static" and not said(scenario, "cache_differs")
    with pytest.raises(Unsupported, match="Use dynamic"):
        live(tiny(BLIP), BRIEF, "backend.cache_implementation=static")


@pytest.mark.slow
@pytest.mark.parametrize(("class_name", "target"), [(BLIP, "forward"), (BLIP2, "model"), (LLAVA, "forward")])
def test_every_layer_runs_compiled(live, tiny, class_name, target):
    expected = live(tiny(class_name), BRIEF).call()
    options = ("backend.torch_compile=true", "backend.torch_compile_config.backend=eager")
    scenario = live(tiny(class_name), BRIEF, *options, f"backend.torch_compile_target={target}")
    with torch.profiler.profile() as profile:
        assert torch.equal(scenario.call(), expected)

    def compiled(event):
        return event is not None and ("Torch-Compiled Region" in event.name or compiled(event.cpu_parent))

    layers = [event for event in profile.events() if re.search("conv2d|scaled_dot_product|aten::bmm", event.name)]
    assert "aten::conv2d" in {event.name for event in layers} and len(layers) > 3
    assert all(map(compiled, layers))
