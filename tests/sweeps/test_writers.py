"""Several writers on one output folder: other commands, and the jobs of the submitit plug-in."""

import itertools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import records
from support.commands import BENCH, QUICK

from steadybench.compose.composer import Composer
from steadybench.core import store
from steadybench.launchers.interpreter import devices_of
from steadybench.studies.bench import Bench, Observer

SHORT = (*QUICK, "scenario.new_tokens=2")
TOKEN = "hf_NotARealToken9876543210"


def assert_one_at_a_time(journal):
    pids = [json.loads(line)["pid"] for line in journal.read_text().splitlines()]
    assert len(list(itertools.groupby(pids))) == len(set(pids)) > 1


def test_writers_of_one_point_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: records.save(tmp_path, [records.trial(records.rank([n]))]), range(1, 25)))
    assert {store.read(path).value("forward.latency") for path in tmp_path.rglob("result*.json")} == set(range(1, 25))


def test_a_device_is_shared_only_on_request(tmp_path):
    class MustWait(Observer):
        def progress(self, event):
            raise RuntimeError(event.phase)

    common = ["backend.model=m", f"output_dir={tmp_path}"]
    alone, sharing = Composer().experiment(common), Composer().experiment([*common, "launcher.share_device=true"])
    with store.holding_devices(tmp_path, devices_of(alone), lambda: None):
        with pytest.raises(RuntimeError, match="waiting for the device"), Bench(MustWait()).holding(alone):
            pass
        with Bench(MustWait()).holding(sharing):
            pass


@pytest.mark.slow
def test_two_commands_share_out_one_sweep(known, tmp_path):
    journal = tmp_path / "journal"
    slow = ("model.overrides.prefill_seconds=0.1", f"model.overrides.journal={journal}")
    words = [BENCH, "-m", *known, *SHORT, *slow, "backend.seed=range(6)", "resume=true"]
    writers = [subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert all("6 points (6 ok)" in writer.communicate()[0] for writer in writers)
    assert len(list(tmp_path.rglob("result*.json"))) == 6
    assert_one_at_a_time(journal)


@pytest.mark.slow
def test_submitit_jobs_write_to_the_same_store(command, known, tmp_path):
    journal = tmp_path / "journal"
    sweep = ("model.overrides.fault=good,segfault", f"model.overrides.journal={journal}")
    run = command("-m", "hydra/launcher=submitit_local", *known, *SHORT, *sweep, f"backend.model_kwargs.token={TOKEN}")
    assert run.code == 1, run.err
    assert [result["status"] for result in run.results] == ["ok", "crashed"]
    assert "2 points (1 ok, 1 crashed)" in run.out
    assert len(list(run.folder.rglob("*_submitted.pkl"))) == 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert_one_at_a_time(journal)
