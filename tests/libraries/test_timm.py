"""timm needs a torchvision that was built for its torch, so its points run in an environment of their own.

STEADYBENCH_TIMM_PYTHON names the interpreter of one. Otherwise it is built once, in build/timm.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import readers
from support.commands import QUICK

from steadybench.core.errors import Unsupported

ROOT = Path(__file__).parents[2]
RESNET = "timm/resnet18.a1_in1k"
PACKAGES = ("torch==2.14.1", "torchvision==0.29.1", "timm==1.0.32")
PINNED_AS_HERE = ("accelerate", "transformers")

# Prints the largest difference between the logits of the timed calls and those of timm alone.
AGAINST_TIMM = """
import sys, pathlib, timm, torch
from PIL import Image
from steadybench.config.experiment import Experiment
from steadybench.measure.session import Session
from steadybench.scenarios.inference import Inference

name, folder = sys.argv[1:]
keys = {"inputs": folder, "input_shapes": {"batch_size": 5}, "warmup_runs": 0}
scenario = Inference(Session(Experiment.from_dict({"backend": {"model": name, "device": "cpu"}, "scenario": keys})))
scenario.start()
model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images = [transform(Image.open(path).convert("RGB")) for path in sorted(pathlib.Path(folder).iterdir())]
print((scenario.call().logits - model(torch.stack(images))).abs().max().item())
"""


@pytest.fixture(scope="module")
def python():
    if named := os.environ.get("STEADYBENCH_TIMM_PYTHON"):
        return named
    folder = ROOT / "build/timm"
    pins = [line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith(PINNED_AS_HERE)]
    wanted, stamp = [*PACKAGES, *pins], folder / "installed.json"
    if not (stamp.is_file() and json.loads(stamp.read_text()) == wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile", *wanted], check=True)
        stamp.write_text(json.dumps(wanted))
    return folder / "bin/python"


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for index in range(5):
        pixels = np.random.default_rng(index).integers(256, size=(6 + index, 12 - index, 3), dtype=np.uint8)
        picture = Image.fromarray(pixels).resize((40 * pixels.shape[1], 40 * pixels.shape[0]))
        picture.convert("L" if index == 2 else "RGB").save(folder / f"{index}.{'png' if index % 2 else 'jpg'}")
    return folder


@pytest.mark.slow
def test_resnet_on_a_folder_of_images(python, photos, bench):
    keys = (f"backend.model={RESNET}", f"launcher.python={python}", f"scenario.inputs={photos}", *QUICK)
    result = bench(*keys, "scenario.input_shapes.batch_size=2", "scenario.drift=true", "scenario.efficiency=false").ok
    effective = result["effective"]
    assert (effective["library"], effective["task"]) == ("timm", "image-classification")
    assert (effective["inputs"]["rows"], effective["parameters"]) == (5, 11_689_512)
    assert [call["rows"] for call in result["trials"][0]["ranks"][0]["calls"]] == [2, 2, 1]
    assert result["metrics"]["quality.agreement"]["value"] == 1
    assert result["environment"]["libraries"]["timm"]


@pytest.mark.slow
def test_the_logits_are_timms(python, photos):
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    done = subprocess.run([python, "-c", AGAINST_TIMM, RESNET, photos], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-4


@pytest.mark.slow
def test_random_inputs_keep_the_backbone_unless_the_library_is_named(python, bench, tmp_path):
    saved = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": {"input_size": [3, 160, 160]}}
    (folder := tmp_path / "small").mkdir()
    (folder / "config.json").write_text(json.dumps(saved))
    keys = (f"backend.model={folder}", f"launcher.python={python}", "backend.no_weights=true", *QUICK)
    sweep = bench("-m", *keys, "scenario.efficiency=false", "backend.library=null,timm")
    assert sweep.ok
    ran = [(result["effective"]["task"], result["effective"]["input_shapes"]["height"]) for result in sweep.results]
    assert ran == [("feature-extraction", 224), ("image-classification", 160)]


@pytest.mark.slow
@pytest.mark.parametrize(("is_dynamic", "height"), [(True, 224), (False, 160)])
def test_a_backbone_gets_its_own_size_only_if_it_takes_no_other(python, bench, tmp_path, is_dynamic, height):
    sizes = {"input_size": [3, 160, 160], "fixed_input_size": True}
    arguments = {"img_size": 160, "depth": 1, "dynamic_img_size": is_dynamic}
    saved = {"architecture": "vit_tiny_patch16_224", "num_classes": 0, "pretrained_cfg": sizes, "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    keys = (f"backend.model={tmp_path}", f"launcher.python={python}", "backend.no_weights=true", *QUICK)
    assert bench(*keys, "scenario.efficiency=false").ok["effective"]["input_shapes"]["height"] == height


@pytest.mark.skipif(bool(find_spec("timm")), reason="timm is installed")
def test_the_refusals(tmp_path, bert):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    with pytest.raises(Unsupported, match="pip install timm"):
        readers.run(tmp_path, {})
    with pytest.raises(Unsupported, match="was not saved by timm"):
        readers.run(bert, {}, backend={"library": "timm"})
