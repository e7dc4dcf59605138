"""Splitting the model over the ranks: by transformers' own plan, or in DeepSpeed's inference engine."""

import dataclasses
import fcntl
import importlib
import importlib.util
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from steadybench.core import swap
from steadybench.core.errors import PointFailure, Unsupported, missing_package, suggest
from steadybench.engines.pytorch.module import Step
from steadybench.measure.session import Progress, Session
from steadybench.system import memory

_ARGUMENTS = "backend.deepspeed_inference_config"
_GPU_ONLY = ("replace_with_kernel_inject", "enable_cuda_graph", "use_triton")
# DeepSpeed imports these only as it splits a model, which would put them in the load time.
_LATE_IMPORTS = ("deepspeed.module_inject.auto_ep_layer", "transformers.models.gpt2.modeling_gpt2")
_OPERATOR = "deepspeed_shm_comm"
_BYTES_A_RANK = 68 * 2**20


class Splitting(Step):
    """What the ways of splitting share. Each is judged by the sizes that the weights really have on this rank."""

    optional = True

    @property
    def world_size(self) -> int:
        return dist.get_world_size() if self.session.distributed else 1

    def outline(self) -> Any:
        """The whole model, without weights. Its sizes are remembered."""
        model = self.engine.outline()
        self._whole = {name: weight.numel() for name, weight in model.named_parameters(remove_duplicate=False)}
        self._parameters = sum(weight.numel() for weight in model.parameters())
        return model

    def effective(self, model: Any) -> dict[str, Any]:
        sharded = {
            name.rpartition(".")[0]
            for name, weight in self.engine.base.named_parameters(remove_duplicate=False)
            if (weight.to_local() if hasattr(weight, "to_local") else weight).numel() < self._whole.get(name, 0)
        }
        if self.world_size > 1 and not sharded:
            self.session.warn(
                "nothing_sharded",
                f"{self.key} split no layer of this model, so each rank ran a whole copy. Use launcher=process.",
            )
        return {"sharded_modules": len(sharded), "parameters": self._parameters}


class TensorParallel(Splitting):
    key = "backend.tp_plan"

    def prepare(self, loader: dict[str, Any]) -> None:
        model = self.outline()
        if not model.base_model._tp_plan:
            raise Unsupported(
                f"backend.tp_plan=auto needs a plan, and transformers has none for a {model.config.model_type} model. "
                "Try backend.deepspeed_inference=true, or a model such as Llama, Mistral or Qwen."
            )
        self._require_whole_heads(model.config.get_text_config())
        for module in ("torch.distributed.tensor", "torch.distributed.tensor.parallel"):
            importlib.import_module(module)
        if self.engine.device.type == "cpu" and torch._C._get_accelerator().type != "cpu":
            # transformers builds its mesh on the accelerator that torch was compiled for, present or not.
            cpu = swap.items(vars(torch._C), {"_get_accelerator": lambda *_: self.engine.device})
            self.session.cleanup.enter_context(cpu)
        del loader["device_map"]
        settings = importlib.import_module("transformers.distributed").DistributedConfig
        if "tp_plan" in {field.name for field in dataclasses.fields(settings)}:
            loader["distributed_config"] = settings(tp_size=self.world_size, tp_plan=self.config.tp_plan)
        else:
            loader["tp_plan"] = self.config.tp_plan

    def _require_whole_heads(self, config: Any) -> None:
        counts = {name: getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")}
        heads = {name: count for name, count in counts.items() if isinstance(count, int)}
        for name, count in heads.items():
            if count % self.world_size:
                fitting = [str(n) for n in range(2, count + 1) if not any(each % n for each in heads.values())]
                way_out = f"Use {' or '.join(fitting)} ranks, or another model" if fitting else "Use another model"
                raise Unsupported(
                    f"backend.tp_plan cannot share {name}={count} evenly among {self.world_size} ranks. {way_out}."
                )


def _path_with_ninja() -> str:
    """pip puts ninja beside the interpreter. An environment's own comes first, since another would rebuild it all."""
    folders = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    return os.pathsep.join(folders if sys.prefix == sys.base_prefix else reversed(folders))


def import_deepspeed(step: Step, needed_by: str) -> Any:
    """It reads its device and its ranks from the environment."""
    if importlib.util.find_spec("deepspeed") is None:
        raise missing_package(needed_by, "deepspeed", extra="deepspeed")
    variables = {
        "DS_ACCELERATOR": step.engine.device.type,
        "LOCAL_SIZE": os.environ["LOCAL_WORLD_SIZE"] if step.session.distributed else "1",
        "PATH": _path_with_ninja(),
    }
    step.session.cleanup.enter_context(swap.items(os.environ, variables))
    step.session.report(Progress("importing DeepSpeed"))
    return importlib.import_module("deepspeed")


def join(session: Session, library: Any, device: torch.device) -> None:
    """On a CPU the ranks add up their parts in /dev/shm, through an operator that DeepSpeed compiles on first use."""
    for name in _LATE_IMPORTS:
        with suppress(ImportError):
            importlib.import_module(name)
    if device.type != "cpu":
        library.init_distributed("nccl")
        return
    size = dist.get_world_size()
    free = shutil.disk_usage(memory.SHARED).free if memory.SHARED.is_dir() else 0
    ranks: list[Any] = [None] * size
    dist.all_gather_object(ranks, (os.getpid(), free))
    pids, room = zip(*ranks, strict=True)
    one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == size
    if one_node and min(room) >= size * _BYTES_A_RANK:
        _build_operator(session)
    else:
        library.ops.__compatible_ops__[_OPERATOR] = False  # DeepSpeed would use it all the same, and crash
        if one_node:
            session.warn(
                "deepspeed_without_shm",
                f"DeepSpeed needs {size * _BYTES_A_RANK // 2**20} MiB free in {memory.SHARED}, so its ranks "
                "talked over gloo, which is slower. Make that folder larger (in Docker, with --shm-size).",
            )
    # It names its files after MASTER_ADDR, and never removes them.
    with swap.items(os.environ, {"MASTER_ADDR": memory.mark(pids)}):
        library.init_distributed("gloo")
    dist.barrier()  # every rank has mapped them, so they need no name any longer
    memory.sweep(os.getpid())


def _build_operator(session: Session) -> None:
    session.report(Progress("building DeepSpeed's operator", detail="slow only the first time"))
    folder = Path(importlib.import_module("torch.utils.cpp_extension")._get_build_directory(_OPERATOR, verbose=False))
    with (folder / "steadybench.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock.fileno()).st_size:  # a worker was killed here, and torch would wait on its lock for ever
            (folder / "lock").unlink(missing_ok=True)
        print("building", file=lock, flush=True)
        try:
            importlib.import_module("deepspeed.comm.torch").build_shm_op()
        except RuntimeError as error:
            raise PointFailure(
                "DeepSpeed could not build its operator for CPU ranks. It needs ninja and a C++ compiler; "
                "the compiler's words are in the worker's log."
            ) from error
        finally:
            lock.truncate(0)


class DeepSpeed(Splitting):
    key = "backend.deepspeed_inference"

    def prepare(self, loader: dict[str, Any]) -> None:
        self._library = import_deepspeed(self, self.key)
        self._arguments = self._read_arguments()
        if "dtype" in self._arguments:
            loader["dtype"] = self._arguments["dtype"]
        model = self.outline()
        if self.world_size > 1:
            self._require_policy(model)
            join(self.session, self._library, self.engine.device)

    def _read_arguments(self) -> dict[str, Any]:
        """The user's, checked by DeepSpeed's own schema, with our defaults where its own would change the model."""
        schema = self._library.inference.config.DeepSpeedInferenceConfig
        names = {alias: name for name, field in schema.model_fields.items() for alias in (name, field.alias) if alias}
        arguments = {}
        for key, value in self.config.deepspeed_inference_config.items():
            if key not in names:
                raise Unsupported(f"Unknown key {_ARGUMENTS}.{key}. {suggest(key, schema.model_fields, 'keys')}")
            if value is not None:
                arguments[names[key]] = value
        if "dtype" in arguments:
            arguments["dtype"] = getattr(torch, arguments["dtype"])
            self._require_dtype(arguments["dtype"])
        try:
            parsed = schema(**arguments)
        except (ValueError, AssertionError) as error:
            problem: Any = error.errors()[0] if hasattr(error, "errors") else {"loc": (), "msg": error}
            where = ".".join(map(str, (_ARGUMENTS, *problem["loc"])))
            raise Unsupported(f"{where} is not valid: {problem['msg']}. Correct it or remove it.") from None
        split = parsed.tensor_parallel
        if "tp_size" in split.model_fields_set and split.tp_size != self.world_size:
            raise Unsupported(
                f"{_ARGUMENTS} asks for tp_size={split.tp_size}, and the launcher has {self.world_size}. "
                f"Use launcher=torchrun with {split.tp_size} ranks, or leave tp_size out."
            )
        for key in _GPU_ONLY:
            if getattr(parsed, key) and self.engine.device.type != "cuda":
                raise Unsupported(f"{_ARGUMENTS}.{key} needs a CUDA GPU. Remove it.")
        if parsed.enable_cuda_graph and self.engine.workload.method == "generate":
            self.session.note(f"{_ARGUMENTS}.enable_cuda_graph", "DeepSpeed's generate goes past its graph")
            del arguments["enable_cuda_graph"]
        elif parsed.enable_cuda_graph and self.world_size > 1:
            raise Unsupported(f"{_ARGUMENTS}.enable_cuda_graph cannot hold a split model. Remove it, or use one rank.")
        if self.engine.workload.kwargs.get("num_beams", 1) > 1:
            raise Unsupported("DeepSpeed cannot search with beams. Remove scenario.generate_kwargs.num_beams.")
        arguments.pop("mp_size", None)
        arguments["tensor_parallel"] = arguments.get("tensor_parallel", {}) | {"tp_size": self.world_size}
        if (prompt := self.engine.workload.inputs.get("input_ids")) is not None:
            length = prompt.shape[-1] + self.engine.workload.kwargs.get("max_new_tokens", 0)
            arguments.setdefault("max_out_tokens", max(parsed.max_out_tokens, length))
        return arguments

    def _require_dtype(self, dtype: torch.dtype) -> None:
        if dtype not in self._library.accelerator.get_accelerator().supported_dtypes():
            raise Unsupported(f"DeepSpeed cannot run {dtype} on this device. Set backend.torch_dtype=float32.")

    def _require_policy(self, model: Any) -> None:
        if self._arguments.get("replace_with_kernel_inject"):
            return
        try:
            self._library.module_inject.auto_tp.AutoTP.tp_parser(model)
        except AssertionError:
            raise Unsupported(
                f"DeepSpeed cannot split a {model.config.model_type} model over several ranks. "
                "Use launcher=process, or a model such as Llama, Mistral or Qwen."
            ) from None

    def apply(self, model: Any) -> Any:
        arguments = {"dtype": model.dtype} | self._arguments
        self._require_dtype(arguments["dtype"])
        return self._library.init_inference(model, arguments)

    def effective(self, model: Any) -> dict[str, Any]:
        kernels = sum(type(module).__module__.startswith("deepspeed.model_impl") for module in model.modules())
        graph = model.cuda_graph_created
        if not (kernels or graph) and (self.world_size == 1 or self._arguments.get("replace_with_kernel_inject")):
            self.session.warn(
                "deepspeed_idle",
                "DeepSpeed put none of its own kernels in the model, so its layers are PyTorch's. It gains from "
                f"launcher=torchrun, or on a GPU from {_ARGUMENTS}.replace_with_kernel_inject=true.",
            )
        found = {"deepspeed": True, "deepspeed_kernel_modules": kernels, "deepspeed_cuda_graph": graph}
        if kernels:  # these layers keep their weights under other names, so only the engine can tell
            return found | {"parameters": self._parameters, "sharded_modules": kernels * (self.world_size > 1)}
        return found | super().effective(model)
