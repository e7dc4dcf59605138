"""`torch.compile`, and the account of whatever was compiled, by this option or by transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from steadybench.core.errors import Unsupported, suggest
from steadybench.engines.pytorch import dynamo
from steadybench.engines.pytorch.module import Step

# Older checkpoints ask for `hybrid`, which generate takes for its default.
GROWING_CACHES = (None, "dynamic", "hybrid", "offloaded", "quantized")


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of like layers."""
    children = list(module.children())
    alike = isinstance(module, nn.ModuleList | nn.Sequential) and len({type(child) for child in children}) == 1
    # A list of bare embeddings or linear layers holds no block, and a list of lists holds them further down.
    if alike and list(children[0].children()) and not isinstance(children[0], nn.ModuleList):
        return children
    return [block for child in children for block in repeated_blocks(child)]


class Compile(Step):
    key = "backend.torch_compile_config"

    def prepare(self, loader: dict[str, Any]) -> None:
        if not self.session.owns_process:
            dynamo.restore_at_exit(self.session.cleanup)
        if self.config.torch_compile:
            self._arguments = self._checked_arguments()
            torch.compile(lambda: None, **self._arguments)  # torch checks the rest, and does its imports
            if not self.session.owns_process:
                torch.compiler.reset()
        self._start = dynamo.Tally.read()

    def _checked_arguments(self) -> dict[str, Any]:
        given = self.config.torch_compile_config
        arguments = {key: value for key, value in given.items() if value is not None and key != "recompile_limit"}
        name = arguments.get("backend", "inductor")
        if name not in torch.compiler.list_backends(exclude_tags=()):
            known = ["eager", "aot_eager", *torch.compiler.list_backends()]
            raise Unsupported(f"{self.key}.backend={name} is not known to torch. {suggest(name, known)}")
        for key in ("mode", "options") if name in ("eager", "aot_eager") else ():
            if arguments.pop(key, None):
                self.session.note(f"{self.key}.{key}", f"the {name} backend has no settings")
        if arguments.get("mode") == "reduce-overhead" and self.engine.device.type != "cuda":
            self.session.note(f"{self.key}.mode", f"it turns on CUDA graphs, and the device is {self.engine.device}")
        return arguments

    def apply(self, model: Any) -> Any:
        if not self.config.torch_compile:
            return model
        # Everything is compiled in place: the wrapper that torch.compile returns hands generate to the original.
        modules = self._modules(model)
        for module in modules:
            if self.config.torch_compile_target == "forward":
                module.forward = torch.compile(module.forward, **self._arguments)
            else:
                nn.Module.compile(module, **self._arguments)
        if self.engine.workload.method == "generate":
            self._take_over_generate(self.engine.stepping)
        limit = dynamo.recompile_limit(self.config.torch_compile_config.get("recompile_limit"), len(modules))
        self.session.cleanup.enter_context(limit)
        return model

    def _take_over_generate(self, base: Any) -> None:
        # With a static cache transformers would compile the model again, with settings of its own. `disable_compile`
        # would stop that too, but make it wait for the GPU after every token, as it does for an uncompiled model.
        base.get_compiled_call = lambda settings: base
        cache = self.engine.workload.kwargs.get("cache_implementation", base.generation_config.cache_implementation)
        if cache not in GROWING_CACHES:
            # The prompt's pass allocates a static cache. Compiled, it cannot pin the addresses that CUDA graphs need.
            from steadybench.hf.models import internals  # the user's own module is compiled without transformers

            internals.leave_prefill_uncompiled(base)
            self.session.note("backend.torch_compile for the first token", "its pass must set up the static cache")

    def _modules(self, model: Any) -> list[Any]:
        base = self.engine.base
        if self.config.torch_compile_target == "regions":
            if blocks := repeated_blocks(base):
                return blocks
            raise Unsupported(
                f"backend.torch_compile_target=regions finds no repeated block in {type(base).__name__}. Use forward."
            )
        if self.engine.workload.method == "generate":
            return self.engine.called_by_generate
        return [model if self.config.torch_compile_target == "model" else base]

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = dynamo.Tally.read()
        yield
        if seconds := before.since().seconds:
            self.session.warn(
                "recompiled",
                f"The model was recompiled while it was being timed, which put {seconds:.2g} s into the timed calls. "
                "Set scenario.warmup_runs higher, or backend.torch_compile_config.dynamic=true.",
            )

    def timings(self) -> dict[str, float]:
        tally = self._start.since()
        return {"compile.latency": tally.seconds} if tally.graphs else {}

    def effective(self, model: Any) -> dict[str, Any]:
        tally = self._start.since()
        self._warn(tally)
        if not (tally.graphs or self.config.torch_compile):
            return {"compiled_graphs": 0}
        on_cuda = {"skipped_cuda_graphs": tally.skipped_cuda_graphs} if self.engine.device.type == "cuda" else {}
        return on_cuda | {
            "compiled_graphs": tally.graphs,
            "graph_breaks": tally.breaks.total(),
            "compile_cache_hits": tally.cache_hits,
        }

    def _warn(self, tally: dynamo.Tally) -> None:
        if self.config.torch_compile and not tally.graphs:
            self.session.warn(
                "nothing_compiled",
                "torch.compile made no graph, so these are the figures of the uncompiled model. Check for "
                f"TORCHDYNAMO_DISABLE and {self.key}.disable, or set {self.key}.fullgraph=true to see the cause.",
            )
        if tally.graphs and not self.config.torch_compile:
            self.session.warn(
                "compiled_by_library",
                "backend.torch_compile is false, but the model ran compiled: transformers does that by itself on a "
                "GPU with a static cache. Add scenario.generate_kwargs.disable_compile=true to measure it without.",
            )
        if tally.limit_hits:
            self.session.warn(
                "recompile_limit",
                "torch.compile reached its recompile limit, so some calls or layers ran uncompiled. "
                f"Raise {self.key}.recompile_limit, or set {self.key}.dynamic=true.",
            )
        if tally.breaks:
            reason = tally.breaks.most_common(1)[0][0].strip().splitlines()[0].rstrip(".")
            self.session.warn(
                "graph_breaks",
                f"Graph breaks: {tally.breaks.total()}, most often for: {reason}. The code at a break runs uncompiled; "
                "launcher.env.TORCH_LOGS=graph_breaks lists them in the worker's log.",
            )
        if tally.skipped_cuda_graphs and self.engine.device.type == "cuda":
            self.session.warn(
                "cuda_graphs_skipped",
                f"Inductor ran {tally.skipped_cuda_graphs} of {tally.graphs} compiled graphs without CUDA graphs. The "
                'worker\'s log gives the cause after "skipping cudagraphs". For generate, try '
                "backend.cache_implementation=static.",
            )
        if tally.cache_hits:
            self.session.warn(
                "compile_cached",
                "Inductor found compiled graphs in its cache on disk, so the compile time is that of a warm start. "
                "For a cold one, set launcher.env.TORCHINDUCTOR_CACHE_DIR to an empty folder.",
            )
