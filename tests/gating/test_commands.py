"""Gates in processes of their own: signals, other environments and the GitHub action."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import transformers
import yaml
from support.commands import BENCH, Family, wait_for

ROOT = Path(__file__).parents[2]
ACTION = ROOT / ".github/actions/gate"


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_no_worker_outlives_the_gate_and_its_pairs_are_kept(known, tmp_path, number):
    family = Family()
    words = [BENCH, "gate", *known, "--candidate=", "--metric=forward.latency=0.0001%", f"output_dir={tmp_path}"]
    with subprocess.Popen(words, env=family.env, stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: list(tmp_path.rglob("pair-0001.json")) and len(family.alive()) >= 6)  # both workers
            if number == signal.SIGKILL:
                max(family.alive(), key=lambda member: len(member.parents())).suspend()  # as in the other's turn
            process.send_signal(number)
            out = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    wait_for(lambda: not family.alive(), 30)
    assert json.loads(next(tmp_path.rglob("pair-0001.json")).read_text())["schema_version"] == 1
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert "interrupted" in out and "forward.latency" in out


@pytest.mark.slow
def test_two_environments_with_other_versions_of_transformers_and_of_steadybench(command, llama, tmp_path):
    """The second has a relabelled copy of transformers, and a steadybench that cannot even be imported."""
    venv.create(tmp_path / "other", symlinks=True)
    site = next((tmp_path / "other").glob("lib/*/site-packages"))
    (site / "main.pth").write_text(sysconfig.get_path("purelib"))
    (site / "steadybench.py").write_text("raise SystemExit('another version of steadybench')")
    source = Path(transformers.__file__).parent
    (site / "transformers").symlink_to(source)
    record = shutil.copytree(
        next(source.parent.glob("transformers-*.dist-info")), site / "transformers-5.99.0.dist-info"
    )
    text = (record / "METADATA").read_text()
    (record / "METADATA").write_text(re.sub(r"(?m)^Version: .*", "Version: 5.99.0", text, count=1))
    sides = ("--candidate", f"launcher.python={tmp_path / 'other'}", "--metric", "forward.latency=300%")
    outcome = command("gate", f"backend.model={llama}", *sides)
    assert outcome.code == 0, outcome.out + outcome.err
    assert re.search(rf"environment.libraries.transformers +{transformers.__version__} +5.99.0", outcome.out)
    assert "different outputs" not in outcome.out


def run_action(folder, **inputs):
    """The action's last step, as a runner would start it."""
    action = yaml.safe_load((ACTION / "action.yml").read_text())
    values = {name: spec["default"] for name, spec in action["inputs"].items()} | {"python": sys.executable} | inputs
    step = action["runs"]["steps"][-1]
    env = {name: values[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", text)[1]] for name, text in step["env"].items()}
    env |= {"GITHUB_ACTION_PATH": str(ACTION), "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
    words = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(words, env=os.environ | env, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_the_action_gates_one_checkout_against_another(known, tmp_path):
    folder = shutil.copytree(known[0].partition("=")[2], tmp_path / "model")
    with (folder / "known_model.py").open("a") as code:
        code.write("\nKnownForCausalLM._on_prompt = __import__('their_code').work\n")
    for checkout, seconds in (("base", 0.001), ("head", 0.02)):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "their_code.py").write_text(f"import time\ndef work(*_): time.sleep({seconds})\n")
    sides = {"baseline": "launcher.env.PYTHONPATH=base", "candidate": "launcher.env.PYTHONPATH=head"}
    done = run_action(tmp_path, arguments=f"backend.model={folder} {known[1]}", metrics="forward.latency\n", **sides)
    assert done.returncode == 1, done.stdout + done.stderr
    assert (tmp_path / "outputs").read_text() == "exit-code=1\nverdict=regression\n"
    assert "| forward.latency |" in (tmp_path / "summary").read_text()


@pytest.mark.slow
def test_the_action_only_warns_of_an_inconclusive_gate(known, tmp_path):
    done = run_action(tmp_path, arguments=" ".join(known), metrics="forward.latency", budget="0.001")
    assert (done.returncode, "::warning::" in done.stdout) == (0, True)
    assert (tmp_path / "outputs").read_text() == "exit-code=3\nverdict=inconclusive\n"


def test_no_shell_reads_the_actions_inputs(tmp_path):
    done = run_action(tmp_path, arguments="backend.model=x", threshold="$(touch ran)")
    assert (done.returncode, (tmp_path / "ran").exists()) == (2, False)
    assert "--threshold $(touch ran) is not valid" in done.stderr


@pytest.mark.parametrize("workflow", [".github/workflows/regression.yml", "examples/workflows/gate.yml"])
def test_the_workflows_give_the_action_only_inputs_that_it_has(workflow):
    (job,) = yaml.safe_load((ROOT / workflow).read_text())["jobs"].values()
    (step,) = [step for step in job["steps"] if "actions/gate" in step.get("uses", "")]
    assert step["with"].keys() <= yaml.safe_load((ACTION / "action.yml").read_text())["inputs"].keys()
