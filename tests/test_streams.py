"""The command's surroundings: outputs that are closed, a terminal that hangs up, and files of earlier commands."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.commands import BENCH, QUICK, wait_for
from support.sweeps import save_point


@pytest.fixture
def compare(tmp_path):
    """The words of a command that passes, and starts no worker."""
    save_point(tmp_path / "run", 0.01)
    return ["compare", *[str(tmp_path / "run")] * 2, "--metric=memory.weights", f"--json={tmp_path / 'v.json'}"]


def redirected(redirection, *words):
    return subprocess.run(["sh", "-c", f'exec "$@" {redirection}', "sh", BENCH, *words], capture_output=True, text=True)


def test_a_pass_is_a_pass_with_nobody_to_read_it(compare, tmp_path):
    assert redirected(">&- 2>&- <&-", *compare).returncode == 0
    reader, writer = os.pipe()
    os.close(reader)
    codes = [subprocess.run([BENCH, *words], stdout=writer).returncode for words in (compare, ["show", tmp_path])]
    os.close(writer)
    assert codes == [0, 128 + signal.SIGPIPE]


@pytest.mark.slow
@pytest.mark.parametrize("words", [QUICK, ("gate", "--candidate=", "--metric=memory.weights")], ids=["run", "gate"])
def test_the_work_goes_on_with_both_outputs_closed(known, tmp_path, words):
    assert redirected(">&- 2>&-", *words, *known, "scenario.efficiency=false", f"output_dir={tmp_path}").returncode == 0
    assert "memory.weights" in next(tmp_path.rglob("verdict.json" if "gate" in words else "result.json")).read_text()


@pytest.mark.slow
def test_a_gate_whose_terminal_hangs_up_writes_its_verdict(known, tmp_path):
    ours, terminal = os.openpty()
    words = [BENCH, "gate", *known, "--candidate=", f"--json={tmp_path / 'v.json'}", f"output_dir={tmp_path}"]
    with subprocess.Popen(words, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        wait_for(lambda: list(tmp_path.rglob("*.log")))
        os.close(ours)
        process.send_signal(signal.SIGHUP)
    assert (process.returncode, json.loads((tmp_path / "v.json").read_text())["interrupted"]) == (130, True)


@pytest.mark.parametrize(
    "refused", ["gate --candidate backend.sede=1", "gate --budget soon", "compare a b", "tradeoff"]
)
def test_a_refused_command_leaves_no_earlier_answer_and_no_other_file_is_touched(bench, compare, tmp_path, refused):
    verdict, summary, result = tmp_path / "v.json", tmp_path / "v.md", next(tmp_path.rglob("result.json"))
    assert bench(*compare, "--markdown", summary).code == 0 and verdict.exists() and summary.exists()
    assert bench(*refused.split(), "--json", verdict, "--markdown", summary).code == 2
    assert bench(*refused.split(), "--json", result).code == 2
    assert (verdict.exists(), summary.exists(), result.exists()) == (False, False, True)


@pytest.mark.parametrize(
    ("use", "code"),
    [
        ("from steadybench.cli.main import main; sys.platform = 'win32'; sys.exit(main())", 2),
        ("import steadybench; sys.platform = 'win32'; sys.tracebacklimit = 0; steadybench.run()", 1),
    ],
)
def test_windows_is_refused_in_one_line(use, code):
    script = f"import signal, sys; sys.modules.update(fcntl=None, resource=None); del signal.SIGHUP; {use}"
    done = subprocess.run([sys.executable, "-c", script, "model=llama_tiny"], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1) and "WSL" in done.stderr
