"""The fork server that a command starts before it has composed its points."""

import pytest
from support import naps
from support.commands import QUICK

from steadybench.compose.composer import Composer
from steadybench.launchers import forkserver
from steadybench.launchers.base import Launchers
from steadybench.launchers.interpreter import Interpreter
from steadybench.measure.session import Progress
from steadybench.studies.bench import Bench, Observer

NAP = ["model=custom", "backend=python", f"model.factory={naps.__file__}:nap"]


@pytest.fixture
def early(monkeypatch):
    """Starts it, and gives its process."""
    monkeypatch.setattr(forkserver.cpu, "allowed_cores", lambda: [0, 1])

    def start(lines):
        forkserver.head_start(lines)
        (server,) = forkserver._ahead.values()
        return server._process

    yield start
    forkserver.end_head_start()


@pytest.mark.parametrize("lines", [["backend.model=m"], ["model=llama_tiny", "backend.device=cpu"]])
def test_the_guess_is_right_for_an_ordinary_point(lines):
    assert Interpreter.usual(lines) == Interpreter.of(Composer().experiment(lines))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_wrong_guess_has_ended_before_a_worker_is_asked_anything(early, tmp_path, method):
    process, launchers = early(NAP), Launchers(many=True)
    with launchers.start(Composer().experiment([*NAP, f"launcher.start_method={method}"]), tmp_path / "log") as worker:
        assert process.poll() is not None and worker.start_method == method
    launchers.close()


def test_it_does_not_import_beside_another_command_that_is_measuring(early):
    process = early([])
    Bench(Observer()).waits(Progress("waiting"))
    assert process.poll() is not None


@pytest.mark.slow
def test_a_real_sweep_starts_one_interpreter_and_does_so_before_it_imports_hydra(command, llama, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def note(event, details):\n"
        "    if event == 'subprocess.Popen' and any('boot.py' in str(word) for word in details[1]):\n"
        "        print('started with Hydra:', 'hydra' in sys.modules, file=sys.stderr)\n"
        "sys.addaudithook(note)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    run = command("-m", f"backend.model={llama}", "scenario.new_tokens=1,2", *QUICK)
    assert run.ok["effective"]["start_method"] == "forkserver"
    assert [line for line in run.err.splitlines() if "with Hydra" in line] == ["started with Hydra: False"]
