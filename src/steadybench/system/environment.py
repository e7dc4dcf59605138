"""The environment that a result records, and the part of it that decides whether a result still holds."""

import os
import platform
import subprocess
from functools import cache
from importlib import metadata
from typing import Any

from steadybench.core.version import __version__
from steadybench.system import cgroup, cpu, gpus

_LIBRARIES = (
    *("torch", "transformers", "accelerate", "bitsandbytes", "peft", "numpy", "deepspeed", "torchao", "triton"),
    *("onnx", "onnxruntime", "onnxruntime-gpu", "datasets"),
)
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_WAIT_POLICY",
    "LD_PRELOAD",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)


@cache
def installed_version(distribution: str) -> str | None:
    """A package's version, read without importing it."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def commit_of(folder: str | None = None) -> dict[str, Any] | None:
    """Of the checkout that holds this folder, or the current one."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next((line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid")), "(initial)")
    return None if commit == "(initial)" else {"commit": commit, "dirty": any(line[:1] != b"#" for line in lines)}


def library_versions() -> dict[str, str]:
    return {"steadybench": __version__} | {name: found for name in _LIBRARIES if (found := installed_version(name))}


def describe() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "platform": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "libraries": library_versions(),
        "cpu": cpu.describe(),
        "memory": {
            "total": os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            "cgroup_limit": cgroup.memory_limit(),
        },
        "gpus": gpus.visible(os.environ),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "git": commit_of(),
        "load_average": list(os.getloadavg()),
    }


def hardware(environment: dict[str, Any]) -> dict[str, Any]:
    """What two machines must share to count as the same. Their names and serial numbers may differ."""
    processor = environment.get("cpu", {})
    return {
        "cpu": [processor.get(key) for key in ("model", "architecture", "features", "available_cores")],
        # What the kernel reserves moves the total a little from boot to boot.
        "memory": round(environment.get("memory", {}).get("total", 0) / 2**30),
        "gpus": [[gpu["name"], gpu["memory"], gpu["driver"]] for gpu in environment.get("gpus", [])],
    }


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What has changed, of the things that a figure depends on."""

    def parts(environment: dict[str, Any]) -> dict[str, Any]:
        variables = {k: v for k, v in environment.get("variables", {}).items() if k != "CUDA_VISIBLE_DEVICES"}
        return {
            "the model's files": environment.get("model_files"),
            "the data": environment.get("data_files"),
            "the library versions": [environment.get("python"), environment.get("libraries")],
            "the hardware": hardware(environment),
            "the thread or allocator variables": variables,
        }

    old, new = parts(before), parts(now)
    return [name for name in old if old[name] != new[name]]
