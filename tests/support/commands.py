"""Running `bench`, and looking at what it left."""

import json
import os
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCH = str(Path(sys.executable).with_name("bench"))
QUICK = ("scenario.warmup_runs=1", "scenario.iterations=2", "scenario.duration=0")


@dataclass
class Outcome:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def results(self):
        """Each result.json, the oldest first."""
        results = [json.loads(path.read_text()) for path in self.folder.rglob("result.json")]
        return sorted(results, key=lambda result: result["created_at"])

    @property
    def result(self):
        """The newest result."""
        assert self.results, self.err
        return self.results[-1]

    @property
    def ok(self):
        """The newest result, of a command that succeeded."""
        assert self.code == 0, self.out + self.err + "".join(log.read_text() for log in self.folder.rglob("worker.log"))
        return self.result


def warning(result, code):
    """The messages of a result's warnings with this code, joined."""
    return "\n".join(notice["message"] for notice in result["warnings"] if notice["code"] == code)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


class Family:
    """Finds every process that descends from a command, orphans included, by a mark in its environment."""

    def __init__(self):
        self.env = {**os.environ, "TEST_FAMILY": uuid.uuid4().hex}

    def alive(self):
        found = psutil.process_iter(["environ", "status"])
        marked = [p for p in found if (p.info["environ"] or {}).get("TEST_FAMILY") == self.env["TEST_FAMILY"]]
        return [process for process in marked if process.info["status"] != psutil.STATUS_ZOMBIE]
