import logging
import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack

# Before transformers is imported: keep the tests' remote code and exports out of the user's own caches.
_MODULES = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _MODULES.name
_CACHE = tempfile.TemporaryDirectory()
os.environ["STEADYBENCH_CACHE"] = _CACHE.name
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # tests run side by side, and spinning threads would starve them
signal.signal(signal.SIGINT, signal.default_int_handler)  # tests send it, and a shell's background job ignores it
for _name in ("torchao", "torch.utils._pytree"):  # importing torchao logs the GPU kernels that it lacks
    logging.getLogger(_name).addFilter(lambda record: record.levelno > logging.WARNING)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402
from support import models  # noqa: E402
from support.commands import BENCH, QUICK, Outcome  # noqa: E402

from steadybench.cli.main import main  # noqa: E402
from steadybench.compose.composer import Composer  # noqa: E402
from steadybench.core.errors import Unsupported  # noqa: E402
from steadybench.launchers.base import Launchers  # noqa: E402
from steadybench.measure.session import Session  # noqa: E402
from steadybench.scenarios.inference import Inference  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The manual's commands take as long as all the other tests together, so they must not start last."""
    items.sort(key=lambda item: item.path.name != "test_manual.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save_llama(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return models.save_bert(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture(scope="session")
def known(tmp_path_factory):
    """The overrides that choose the model of support/known_model.py."""
    folder = models.save_known(tmp_path_factory.mktemp("models") / "known")
    return f"backend.model={folder}", "backend.model_kwargs.trust_remote_code=true"


@pytest.fixture(scope="session")
def shared_launcher():
    launcher = Launchers(many=True)
    yield launcher
    launcher.close()


def _with_output(arguments, folder):
    takes_none = arguments and arguments[0] in ("show", "compare", "report", "cache")
    given = any(str(word).startswith("output_dir=") for word in arguments)
    return [*map(str, arguments), *([] if takes_none or given else [f"output_dir={folder}"])]


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch, shared_launcher):
    """The command, called in this process. Its workers are real, and all tests share one fork server."""
    own_start = Launchers.start

    def start(self, experiment, log, report=lambda event: None):
        return own_start(shared_launcher if experiment.launcher.name == "process" else self, experiment, log, report)

    monkeypatch.setattr(Launchers, "start", start)

    def run(*arguments):
        monkeypatch.delenv("PYTEST_CURRENT_TEST", raising=False)  # the environment is part of a server's identity
        capsys.readouterr()
        code = main(_with_output(arguments, tmp_path / "out"))
        return Outcome(code, *capsys.readouterr(), tmp_path / "out")

    return run


@pytest.fixture
def command(tmp_path):
    """The installed command in a process of its own. Each use pays for importing torch."""

    def run(*arguments, **options):
        words = [BENCH, *_with_output(arguments, tmp_path / "out")]
        done = subprocess.run(words, capture_output=True, text=True, timeout=600, **{"cwd": tmp_path, **options})
        return Outcome(done.returncode, done.stdout, done.stderr, tmp_path / "out")

    return run


@pytest.fixture
def live():
    """A started scenario in this process, on the CPU, for looking at the model itself.

    `.engine.model` is the model, `.call()` makes the workload's call, and `.finish()` gives the rank's record.
    Starting another ends the one before.
    """
    with ExitStack() as stack:

        def start(*overrides):
            stack.close()
            experiment = Composer().experiment(["backend.device=cpu", *QUICK, *map(str, overrides)])
            if experiment.refusal:
                raise Unsupported(experiment.refusal)
            session = Session(experiment, owns_process=False, warnings=list(experiment.notices))
            stack.enter_context(session.cleanup)
            scenario = Inference(session)
            scenario.start()
            return scenario

        yield start
