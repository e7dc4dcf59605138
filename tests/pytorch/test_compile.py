import pytest
import torch
import transformers
from support import models
from support.commands import QUICK, warning
from support.started import FORWARD, effective, said
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_utils

from steadybench.engines.pytorch import dynamo
from steadybench.engines.pytorch.compile import Compile

COMPILE = ("backend.torch_compile=true", "backend.torch_compile_config.backend=eager")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("models") / "small", num_hidden_layers=1)


def longer(scenario, length):
    ids = torch.ones(1, length, dtype=torch.long)
    return scenario.call(input_ids=ids, attention_mask=ids)


@pytest.mark.parametrize("method", ["forward", "generate"])
@pytest.mark.parametrize("target", ["forward", "model", "regions"])
@pytest.mark.slow
def test_every_target_reaches_every_method(start, small, target, method):
    options = (f"scenario.method={method}", "scenario.new_tokens=2")
    expected = start(small, *options).call()[0]
    scenario = start(small, *options, *COMPILE, f"backend.torch_compile_target={target}")
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(scenario.call()[0], expected)
    assert any("Torch-Compiled Region" in event.name for event in profile.events())
    base = scenario.engine.base
    compiled = {
        "forward": "forward" in vars(base),
        "model": base._compiled_call_impl is not None,
        "regions": base.model.layers[0]._compiled_call_impl is not None,
    }
    assert [name for name, is_so in compiled.items() if is_so] == [target]
    scenario.measure()
    record = scenario.finish()
    assert record["effective"]["compiled_graphs"] > 0
    assert record["effective"]["output_dtype"] == "float32"
    assert 0 < record["timings"]["compile.latency"] < record["first_call"]["latency"]
    assert not said(scenario, "recompiled") and not said(scenario, "recompile_limit")


@pytest.mark.slow
def test_inductor(bench, small, tmp_path):
    cold = f"launcher.env.TORCHINDUCTOR_CACHE_DIR={tmp_path / 'cache'}"
    options = (f"backend.model={small}", *QUICK, FORWARD, "backend.torch_compile=true", cold)
    first = bench(*options).ok
    assert first["effective"]["compiled_graphs"] == 1 and not warning(first, "compile_cached")
    assert list((tmp_path / "cache" / "fxgraph").iterdir())
    second = bench(*options).ok
    assert second["effective"]["compile_cache_hits"] == 1 and "warm start" in warning(second, "compile_cached")


@pytest.mark.slow
def test_generate_compiles_the_encoder_too(start, t5):
    scenario = start(t5, *COMPILE, "scenario.new_tokens=1")
    with torch.profiler.profile() as profile:
        scenario.engine.base.encoder(input_ids=torch.ones(1, 8, dtype=torch.long))
    assert any("Torch-Compiled Region" in event.name for event in profile.events())


@pytest.mark.slow
def test_regions_of_a_deep_model_stay_under_the_recompile_limit(start, tmp_path):
    deep = models.save_llama(tmp_path, num_hidden_layers=5)
    scenario = start(deep, *COMPILE, "backend.torch_compile_target=regions", "scenario.new_tokens=2")
    assert effective(scenario)["compiled_graphs"] > 8
    assert not said(scenario, "recompile_limit")


def test_with_a_static_cache_only_the_later_tokens_are_compiled(start, small):
    scenario = start(small, *COMPILE, "backend.cache_implementation=static")
    with torch.profiler.profile() as profile:
        scenario.call()
    assert sum("Torch-Compiled Region" in event.name for event in profile.events()) == 3 - 1
    assert "first token" in said(scenario, "not_applicable")


def test_a_checkpoints_hybrid_cache_is_a_dynamic_one(start, tmp_path):
    folder = models.save_llama(tmp_path, num_hidden_layers=1)
    transformers.GenerationConfig(cache_implementation="hybrid").save_pretrained(folder)
    scenario = start(folder, *COMPILE, "scenario.new_tokens=1")
    found = effective(scenario)
    assert (found["cache"], found["compiled_graphs"]) == ("dynamic", 1) and not said(scenario, "not_applicable")


def test_generate_knows_that_the_model_is_compiled_and_does_not_compile_it_again(start, small, monkeypatch):
    """On a GPU it then checks for the end a step late, and does not wait after each token."""
    told = []
    check = transformers.generation.utils.DeferredStopCheck
    scenario = start(small, *COMPILE, "backend.cache_implementation=static")
    monkeypatch.setattr(check, "is_supported", lambda *args, is_compiled, **kwargs: told.append(is_compiled))
    monkeypatch.setattr(torch, "compile", None)
    as_on_a_gpu = transformers.CompileConfig()
    as_on_a_gpu._compile_all_devices = True
    before = dynamo.Tally.read()
    scenario.call(compile_config=as_on_a_gpu)
    assert told == [True] and not before.since().graphs


def test_skipped_cuda_graphs_are_a_warning_on_a_gpu(start, small, monkeypatch):
    scenario = start(small, FORWARD, *COMPILE)
    step = Compile(scenario.engine)
    step.prepare({})
    cudagraph_utils.log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to mutated inputs")
    assert "skipped_cuda_graphs" not in step.effective(None) and not said(scenario, "cuda_graphs_skipped")
    monkeypatch.setattr(scenario.session, "device", "cuda")
    assert step.effective(None)["skipped_cuda_graphs"] == 1
    assert "without CUDA graphs" in said(scenario, "cuda_graphs_skipped")


@pytest.mark.slow
def test_compiling_while_timed_is_a_warning(start, small):
    scenario = start(small, FORWARD, *COMPILE, "backend.torch_compile_target=regions")
    with scenario.engine.watching():
        longer(scenario, 5)
    assert "while it was being timed" in said(scenario, "recompiled")


def test_the_recompile_limit_is_applied_and_reported(start, small):
    scenario = start(small, FORWARD, *COMPILE, "backend.torch_compile_config.recompile_limit=1")
    longer(scenario, 5)
    assert effective(scenario)["compiled_graphs"] == 1
    assert "ran uncompiled" in said(scenario, "recompile_limit")


def test_graph_breaks_are_counted_and_fullgraph_forbids_them(start, small, monkeypatch):
    def broken(self, hidden):
        torch._dynamo.graph_break()
        return self.down_proj(self.up_proj(hidden))

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", broken)
    options = (FORWARD, *COMPILE, "backend.torch_compile_target=regions")
    scenario = start(small, *options)
    assert effective(scenario)["graph_breaks"] > 0
    assert "graph_break" in said(scenario, "graph_breaks")
    with pytest.raises(torch._dynamo.exc.Unsupported):
        start(small, *options, "backend.torch_compile_config.fullgraph=true")


def test_no_graph_is_a_warning(start, small):
    scenario = start(small, *COMPILE, "backend.torch_compile_config.disable=true")
    assert effective(scenario)["compiled_graphs"] == 0
    assert "uncompiled model" in said(scenario, "nothing_compiled")


def test_what_transformers_compiles_by_itself_is_reported(start, small):
    scenario = start(small, "backend.cache_implementation=static")
    as_on_a_gpu = transformers.CompileConfig(backend="eager", mode=None)
    as_on_a_gpu._compile_all_devices = True
    scenario.call(compile_config=as_on_a_gpu)
    record = scenario.finish()
    assert record["effective"]["compiled_graphs"] > 0 and record["timings"]["compile.latency"] > 0
    assert "disable_compile" in said(scenario, "compiled_by_library")


def test_the_calling_process_is_left_as_it_was(start, small):
    before = counters["stats"]["unique_graphs"], torch._dynamo.config.recompile_limit
    for _ in range(2):
        scenario = start(small, FORWARD, *COMPILE, "backend.torch_compile_config.recompile_limit=3")
        assert effective(scenario)["compiled_graphs"] == 1
    scenario.session.cleanup.close()
    assert (counters["stats"]["unique_graphs"], torch._dynamo.config.recompile_limit) == before


def test_an_unknown_backend_or_mode_is_refused(refusal, small):
    on = "backend.torch_compile=true"
    assert "Did you mean inductor" in refusal(small, on, "backend.torch_compile_config.backend=induktor")
    assert "max-autotune" in refusal(small, on, "backend.torch_compile_config.mode=fastest")
