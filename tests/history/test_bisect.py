"""Most of these give each gate made-up pairs, whose truth is known. The search and the repository are real."""

import json
import random
import shlex
import signal
import subprocess
import time
from xml.etree import ElementTree

import pytest
from support.commands import BENCH, Family, wait_for
from support.records import rank
from support.repos import POINT, napper

from steadybench.analysis.bisected import is_bad
from steadybench.cli import gate
from steadybench.studies.bench import EntrantFailure
from steadybench.studies.match import Match

LATENCY = "--metric=forward.latency"


@pytest.fixture
def bisect(bench, tmp_path):
    def run(*words):
        outcome = bench("bisect", *words, *POINT, "--json", tmp_path / "answer.json")
        outcome.answer = json.loads((tmp_path / "answer.json").read_text()) if outcome.code != 2 else None
        return outcome

    return run


class World:
    """A commit's time is the sum of its files in costs/. `spoil` may change a pair's figure, or interrupt."""

    def __init__(self, repository):
        self.repository, self.pairs, self.noise = repository, [], random.Random(0)
        self.spoil = lambda commit, seconds: seconds

    def add(self, *costs):
        """A commit for each. None makes one that does not run."""
        made = []
        for cost in costs:
            name = f"costs/{self.noise.random()}"
            made.append(self.repository.commit({name: str(cost or 0), "state": "broken" if cost is None else "whole"}))
        return made

    def seconds(self, commit):
        lines = self.repository.git("grep", "-h", ".", commit, "--", "costs", "state").split()
        return None if "broken" in lines else sum(float(line) for line in lines if line != "whole") / 1000

    def play(self, match, needs):
        sides = {}
        for entrant in match._order:
            entrant.first_start = 1e-9
            if (seconds := self.seconds(commit := entrant.experiment.launcher.commit)) is None:
                raise EntrantFailure(entrant, "It does not import.", "error")
            level = self.spoil(commit, seconds) * self.noise.gauss(1, 0.003)
            calls = [level * self.noise.gauss(1, 0.002) for _ in range(12)]
            sides[entrant.name] = {"settings": {}, "start_method": "forkserver", "ranks": [rank(calls)]}
        self.pairs.append(commit)
        return {"schema_version": 1, "started_at": "", "seconds": 1, "burst": 3, "sides": sides}


@pytest.fixture
def world(repository, monkeypatch):
    made = World(repository)
    monkeypatch.setattr(Match, "play", lambda match, needs: made.play(match, needs))
    monkeypatch.setattr("steadybench.studies.gate._Point._try_alone", lambda *_: None)
    return made


@pytest.mark.slow
def test_real_workers_find_the_commit_past_one_that_does_not_import(bisect, repository, tmp_path):
    commits = repository.naps(1, 1, None, 1, 4)
    repository.write(napper(None))
    before = repository.snapshot()
    outcome = bisect(commits[0], "main", LATENCY, "--junit", tmp_path / "out.xml")
    assert (outcome.code, outcome.answer["first_bad"]) == (0, commits[4]), outcome.out
    assert f"First bad commit: {commits[4][:10]} Nap for 4 ms" in outcome.out
    assert "a_module_that_is_missing" in outcome.answer["steps"][0]["reason"]
    assert commits[4][:10] in ElementTree.parse(tmp_path / "out.xml").find(".//failure").get("message")
    assert repository.snapshot() == before


@pytest.mark.slow
def test_real_workers_find_the_commit_that_takes_memory(bisect, repository):
    commits = [repository.commit(napper(1, mib)) for mib in (0, 0, 40, 40)]
    answer = bisect(commits[0], commits[-1]).answer
    assert (answer["metric"], answer["first_bad"]) == ("memory.peak", commits[2])


def test_a_step_takes_one_pair_where_that_is_clear(bisect, world):
    commits = world.add(100, *[0] * 4, 10, *[0] * 3)
    answer = bisect(commits[0], commits[-1]).answer
    assert answer["first_bad"] == commits[5] and [step["pairs"] for step in answer["steps"]] == [1, 1, 1]
    assert answer["confirmation"]["baseline"].startswith(commits[4][:10])


def test_no_commit_is_named_when_the_ends_do_not_differ(bisect, world):
    commits = world.add(100, 30, -30)
    outcome = bisect(commits[0], commits[-1])
    assert (outcome.code, outcome.answer["verdict"], outcome.answer["first_bad"]) == (0, "no_change", None)


def test_a_wrong_step_is_found_out_and_mended(bisect, world):
    commits = world.add(100, 0, 0, 0, 10)
    world.spoil = lambda commit, seconds: seconds * (1.1 if commit == commits[2] and commit not in world.pairs else 1)
    outcome = bisect(commits[0], commits[-1])
    assert f"{commits[2][:10]}: bad" in outcome.err and outcome.answer["first_bad"] == commits[4]


def test_a_slowdown_in_small_parts_is_spread(bisect, world):
    commits = world.add(100, *[1.5] * 8)
    outcome = bisect(commits[0], commits[-1])
    assert (outcome.code, outcome.answer["verdict"], outcome.answer["first_bad"]) == (3, "spread", None)
    assert outcome.out.startswith("Spread") and len(outcome.answer["suspects"]) > 4


@pytest.mark.slow
@pytest.mark.parametrize("costs", [(10, 0, 30), (30, 0, 20), (60, 0, 15)])
def test_of_two_large_slowdowns_the_first_is_named_and_the_other_told(bisect, world, costs):
    commits = world.add(100, 0, *costs)
    outcome = bisect(commits[0], commits[-1])
    assert outcome.answer["first_bad"] == commits[2] and "spread over several commits" in outcome.out


def test_a_small_slowdown_before_a_large_one_is_searched_on_its_own_scale(bisect, world):
    commits = world.add(100, 10, 0, 0, 80)
    outcome = bisect(commits[0], commits[-1])
    assert outcome.answer["first_bad"] == commits[1] and {step["pairs"] for step in outcome.answer["steps"]} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("before", [[1.5] * 6, [None, 10]])
def test_a_commit_that_holds_most_is_named_when_what_came_before_cannot_be_placed(bisect, world, before):
    commits = world.add(100, *before, 80)
    outcome = bisect(commits[0], commits[-1])
    assert (outcome.code, outcome.answer["first_bad"], outcome.answer["suspects"]) == (0, commits[-1], [])
    assert outcome.answer["own_change"] > 0.7 and "add more" in outcome.out


@pytest.mark.slow
def test_the_line_after_a_budget_that_ended_gives_more_time(bisect, bench, world):
    commits = world.add(100, 10)
    stopped = bisect(*commits, "--budget=0.000001")
    assert stopped.code == 3
    assert commits[1][:10] in bench(*shlex.split(stopped.out.splitlines()[-1])[1:]).out.splitlines()[0]


def test_resume_tries_a_commit_that_failed_again_and_bears_damaged_files(bisect, world, tmp_path, monkeypatch):
    commits = world.add(100, 0, 10)
    with monkeypatch.context() as patch:
        patch.setattr(world, "seconds", lambda commit: None if commit == commits[1] else World.seconds(world, commit))
        assert bisect(commits[0], "main").answer["verdict"] == "skipped"
    next(tmp_path.glob("**/*-ends/**/pair-0001.json")).write_text("{")
    assert bisect(commits[0], "main", "resume=true").answer["first_bad"] == commits[2]


def test_a_slowdown_behind_commits_that_do_not_run_cannot_be_placed(bisect, world):
    commits = world.add(100, 0, None, None, 10, 0)
    outcome = bisect(commits[0], commits[-1])
    assert (outcome.code, outcome.answer["first_bad"], outcome.answer["suspects"]) == (3, None, commits[2:5])


def test_an_end_that_does_not_run_fails(bisect, world):
    outcome = bisect(*world.add(100, None))
    assert (outcome.code, outcome.answer["verdict"]) == (1, "failed") and "It does not import" in outcome.out


@pytest.mark.parametrize("in_branch", [True, False])
def test_a_merge_is_entered_unless_it_is_to_blame_itself(bisect, world, repository, in_branch):
    """The branch forks before GOOD, and so lacks a gain that GOOD has."""
    world.add(130)
    repository.git("switch", "-qc", "branch")
    branch = world.add(0, 15 * in_branch, 0)
    repository.git("switch", "-q", "main")
    good, _ = world.add(-30, 0)
    repository.git("merge", "-q", "--no-ff", "--no-commit", "branch")
    merge, bad = world.add(0 if in_branch else 15, 0)
    answer = bisect(good, bad).answer
    assert (answer["first_bad"], answer["merges"]) == ((branch[1], [merge]) if in_branch else (merge, []))


def test_resume_measures_only_what_is_left(bisect, world):
    commits = world.add(100, 0, 0, 10, 0)

    def interrupt(commit, seconds):
        if commit == commits[3]:
            raise KeyboardInterrupt
        return seconds

    world.spoil = interrupt
    stopped = bisect(commits[0], "main")
    assert stopped.code == 130 and f"bench bisect {commits[0]} {commits[-1]} " in stopped.out
    world.spoil, world.pairs = lambda commit, seconds: seconds, []
    assert bisect(commits[0], "main", "resume=true").answer["first_bad"] == commits[3]
    assert set(world.pairs) == {commits[3]}
    bisect(commits[0], "main")
    assert commits[-1] in world.pairs


@pytest.mark.slow
def test_a_sweep_follows_one_point(bisect, world):
    commits = world.add(100, 0, 10)
    answer = bisect(commits[0], commits[-1], "-m", "backend.seed=1,2").answer
    assert answer["first_bad"] == commits[2] and answer["point"].startswith("backend.seed=")
    assert [len(answer[gate]["points"]) for gate in ("ends", "confirmation")] == [2, 1]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["main"], "two commits"),
        (["main", "HEAD"], "are both"),
        (["main", "main~1"], "older one first"),
        (["main~1", "main", "launcher.git_ref=main"], "Remove the key"),
        (["main~1", "main", "launcher=inline"], "fresh processes"),
    ],
)
def test_refusals(bisect, repository, words, said):
    repository.naps(1, 1)
    outcome = bisect(*words)
    assert outcome.code == 2 and said in outcome.err


def test_an_end_after_two_dashes_is_text(bench, repository):
    repository.naps(1)
    outcome = bench("bisect", *POINT, "--", "--help", "main")
    assert outcome.code == 2 and "'--help' names no commit" in outcome.err


@pytest.mark.parametrize(("noise", "most_wrong", "most_pairs"), [(0.15, 0, 1.2), (0.5, 0.01, 5)])
def test_a_step_spends_pairs_as_the_noise_demands(noise, most_wrong, most_pairs):
    rng, wrong, pairs = random.Random(0), 0, 0
    for _ in range(2000):
        places = []
        while (bad := is_bad(places, noise, 1)) is None:
            places.append(rng.gauss(0, noise))
        wrong, pairs = wrong + bad, pairs + len(places)
    assert wrong <= most_wrong * 2000 and pairs <= most_pairs * 2000


@pytest.mark.slow
def test_sigkill_at_any_moment_leaves_the_repository_alone_and_the_bisection_resumable(repository, tmp_path):
    commits = repository.naps(*[1] * 5, *[4] * 4)
    for files, keep in (({"bench.py": "stashed"}, ["stash"]), ({"staged.txt": ""}, ["add", "staged.txt"])):
        repository.write(files)
        repository.git(*keep)
    repository.write(napper(None))
    before, family, rng = repository.snapshot(), Family(), random.Random(0)
    words = [BENCH, "bisect", commits[0], "main", *POINT, LATENCY, "resume=true", f"output_dir={tmp_path / 'out'}"]
    env = family.env | {"STEADYBENCH_CACHE": str(tmp_path / "cache")}
    for _ in range(12):
        with subprocess.Popen(words, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(rng.uniform(0.3, 2))
            process.send_signal(signal.SIGKILL)
        wait_for(lambda: not family.alive(), 30)
        assert repository.snapshot() == before
    assert commits[5][:10] in subprocess.run(words, env=env, capture_output=True, text=True).stdout.split("\n")[0]


def test_the_line_to_go_on_pins_the_ends_and_no_value_that_is_spelt_like_one(bisect, world, repository, tmp_path):
    commits = world.add(100, 10)
    repository.git("tag", "nightly", commits[1])
    (tmp_path / "nightly.yaml").write_text("defaults: [steadybench]\n")
    stopped = bisect(commits[0], "-cd", tmp_path, "-cn", "nightly", "nightly", "--budget=0.000001")
    assert f"-cn nightly {commits[1]} " in stopped.out.splitlines()[-1]


def test_the_steps_are_composed_for_all_the_metrics_that_the_ends_were(bisect, world, monkeypatch):
    asked, own = [], gate.matchups
    monkeypatch.setattr(gate, "matchups", lambda *given: asked.append(given[-1].costs) or own(*given))
    commits = world.add(100, 0, 10)
    assert bisect(commits[0], commits[-1], LATENCY, "--metric=forward.throughput").answer["first_bad"] == commits[2]
    assert len(asked) > 2 and all(costs == ["forward.latency", "forward.throughput"] for costs in asked)
