"""The layers of docs/architecture.md. Imports inside functions count; those for annotations alone do not."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
LAYERS = [
    "core",
    "config",
    "system",
    "measure",
    "hf",
    "engines",
    "scenarios",
    "launchers",
    "analysis",
    "studies",
    "views",
    "compose",
    "cli",
    "api",
]
LAYERS += ["runtime", "__init__", "__main__"]
ML = "torch transformers peft bitsandbytes deepspeed accelerate huggingface_hub onnx onnxruntime datasets sklearn scipy"
ML += " diffusers sentence_transformers timm llama_cpp gguf openvino openvino_genai nncf onnxruntime_genai"
ONLY_IN = {
    **dict.fromkeys(ML.split(), ("hf", "engines", "runtime", "launchers.agent")),  # torchrun's agent is a worker
    "numpy": ("hf", "engines", "analysis"),
    **dict.fromkeys(("hydra", "omegaconf"), ("compose",)),
    "rich": ("views",),
    "msgspec": ("core.result", "engines.endpoint", "studies", "views"),  # a model's worker may lack it
    "submitit": ("launchers",),
    "unittest": (),
}
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imports(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in FILES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


IMPORTS = {module: set(imports(ast.parse(path.read_text()))) for module, path in FILES.items()}


def layer(module):
    return [*module.split("."), "__init__"][1]


def test_imports_point_one_way():
    for module, names in IMPORTS.items():
        for name in names & FILES.keys():
            assert LAYERS.index(layer(name)) <= LAYERS.index(layer(module)), f"{module} imports {name}"


def test_there_is_no_circle():
    order = list(
        graphlib.TopologicalSorter({module: names & FILES.keys() for module, names in IMPORTS.items()}).static_order()
    )
    assert len(order) == len(FILES)


def test_a_library_stays_in_its_layers():
    for module, names in IMPORTS.items():
        for name in names:
            places = tuple(f"steadybench.{place}" for place in ONLY_IN.get(name.partition(".")[0], [""]))
            assert module == "steadybench" or module.startswith(places), f"{module} imports {name}"


def test_a_scenario_reaches_no_engine():
    for module, names in IMPORTS.items():
        if layer(module) == "scenarios":
            assert not {layer(name) for name in names & FILES.keys()} & {"hf", "engines"}, module


def test_views_and_studies_name_no_engine():
    """`bench tradeoff` is by definition PyTorch against ONNX Runtime."""
    for folder in ("views", "studies"):
        for path in (SOURCE / "steadybench" / folder).rglob("*.*"):
            if path.suffix != ".pyc" and "tradeoff" not in str(path.relative_to(SOURCE)):
                assert not re.findall("pytorch|onnx", path.read_text(), re.I), path


@pytest.mark.parametrize(
    "layers, absent",
    [("analysis studies views compose cli api", ML), ("measure scenarios", f"{ML} numpy hydra rich")],
    ids=["the parent", "a worker's core"],
)
def test_what_is_never_loaded(layers, absent):
    modules = [module for module in FILES if layer(module) in layers.split()]
    code = f"import sys, steadybench.launchers.worker, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(absent.split()) & set(loaded)
