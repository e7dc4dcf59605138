"""Real tunes, on callables and models whose times, memory and faults are known."""

import json
import shlex
import signal
from pathlib import Path

import pytest
from support import naps
from support.browser import chromium, visiting
from support.commands import QUICK

import steadybench
from steadybench.analysis.tuned import Best, Standing, Tuning
from steadybench.compose import sampling
from steadybench.compose.composer import Composer
from steadybench.compose.space import Space
from steadybench.core import store
from steadybench.studies import match
from steadybench.studies.bench import Heat
from steadybench.studies.tune import goal
from steadybench.studies.tune.heats import Heats
from steadybench.studies.tune.screen import Screen
from steadybench.system import cgroup
from steadybench.views import document
from steadybench.views.tune import summary

OWN = ("model=custom", "backend=python")
NAP = (*OWN, f"model.factory={naps.__file__}:nap")
MLP = ("model=custom", f"model.factory={Path(naps.__file__).with_name('factories.py')}:mlp")
FASTEST = ("--minimize", "latency", "--threshold", "50%")  # wide enough for any machine that runs the tests
SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def tune(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(match, "MOST_TURNS", 4)
    monkeypatch.setitem(goal._BRIEF, "duration", 0)

    def run(*words):
        outcome = bench("tune", *words, "--json", tmp_path / "t.json")
        if outcome.code != 2:
            outcome.answer = answer = json.loads((tmp_path / "t.json").read_text())
            outcome.fates = {" ".join(point["overrides"]): point["fate"] for point in answer["points"]}
            outcome.best = answer["best"]
        return outcome

    return run


def heats(outcome, stage="*"):
    return [json.loads(path.read_text()) for path in sorted(outcome.folder.glob(f"heats/*/{stage}/*.json"))]


def test_the_winner_within_the_bounds_is_confirmed_against_the_config_and_can_be_run(tune, bench, tmp_path):
    space = "together={model.kwargs.ms:9},{model.kwargs.ms:4},{model.kwargs.ms:1,model.kwargs.mib:200}"
    (tmp_path / "mine.yaml").write_text(
        f"defaults: [steadybench, {{override backend: python}}, {{override model: custom}}, _self_]\n"
        f"model: {{factory: '{naps.__file__}:nap', kwargs: {{ms: 16}}}}\nlauncher: {{env: {{MY_TOKEN: s3cr3tvalue}}}}"
    )
    where = ("--where", "memory.peak<150MiB", "--markdown", tmp_path / "t.md")
    outcome = tune("-cn", tmp_path / "mine.yaml", space, "model.kwargs.fault=,load", *FASTEST, *where)
    answer, best = outcome.answer, outcome.best
    assert (outcome.code, answer["schema_version"], answer["verdict"]) == (0, 1, "winner"), outcome.out
    assert best["overrides"][0] == "model.kwargs.ms=4" and answer["reference_is_config"]
    assert best["interval"][0] <= best["gain"] <= best["interval"][1] and 0.55 < best["gain"] < 0.8
    assert sorted(outcome.fates.values()) == ["error"] * 3 + ["finalist", "leader", "out_of_bounds"]
    assert [len(heat["sides"]) for heat in heats(outcome, "confirm")[:3]] == [3] * 3
    assert outcome.out.startswith("Winner: ms=4") and "less time than your config (" in outcome.out
    assert "it cannot load" in outcome.out and (tmp_path / "t.md").read_text().startswith("**Winner")
    assert not any("s3cr3t" in path.read_text() for path in outcome.folder.rglob("*.*") if path.is_file())

    again = ("-cn", outcome.folder / "best.yaml", *QUICK, f"output_dir={tmp_path / 'again'}")
    assert "MY_TOKEN" in bench(*again).err
    assert bench(*again, "launcher.env.MY_TOKEN=s3cr3tvalue").code == 0
    assert steadybench.load(tmp_path / "again")[0].settings["model.kwargs.ms"] == 4


@pytest.mark.slow
def test_the_race_drops_points_says_which_keys_mattered_and_has_a_page(tune, bench, tmp_path):
    outcome = tune(*NAP, "model.kwargs.ms=4,16", "model.kwargs.tag=1,2,3,4", *FASTEST)
    assert outcome.answer["verdict"] == "tie" and outcome.best["overrides"][0] == "model.kwargs.ms=4", outcome.out
    assert {key["name"]: key["mattered"] for key in outcome.answer["keys"]} == {
        "model.kwargs.ms": True,
        "model.kwargs.tag": False,
    }
    assert "Mattered: ms (16 is" in outcome.out and "Did not matter: tag." in outcome.out
    assert heats(outcome, "race") and outcome.best["gain"] < 0 and "more time than your config" in outcome.out
    assert bench("report", outcome.folder, "-o", tmp_path / "r.html").code == 0
    with chromium() as browser, visiting(browser, tmp_path / "r.html") as visit:
        assert visit.page.locator("h1").inner_text() == outcome.out.splitlines()[0]
        assert visit.page.locator("#lead .mark").count()


@pytest.mark.slow
def test_a_point_that_stalls_or_crashes_in_its_turns_does_not_win(tune, tmp_path):
    ways = ["ms:2,model.kwargs.stall:80", f"ms:1,model.kwargs.fault:'{tmp_path / 'ran'}'", "ms:3"]
    space = "together=" + ",".join(f"{{model.kwargs.{way}}}" for way in ways)
    outcome = tune(*NAP, space, *FASTEST)
    assert (outcome.code, outcome.best["overrides"]) == (0, ["model.kwargs.ms=3"]), outcome.out
    assert "crashed" in outcome.fates.values() and "exited with code 9" in outcome.out


@pytest.mark.slow
def test_those_behind_a_leader_that_fails_are_raced_after_all(tune, tmp_path):
    ways = [f"ms:1,model.kwargs.fault:'{tmp_path / 'ran'}'", *(f"ms:10,model.kwargs.tag:{tag}" for tag in range(4))]
    outcome = tune(*NAP, "together=" + ",".join(f"{{model.kwargs.{way}}}" for way in ways), *FASTEST)
    assert sum(point["heats"] > 0 for point in outcome.answer["points"]) == 4 and heats(outcome, "race")


@pytest.mark.slow
def test_a_resumed_tune_meets_a_changed_config_afresh(tune, tmp_path):
    words = (*NAP, "model.kwargs.mib=0,30", "--minimize", "memory.peak", "resume=true")
    gains = []
    for mib in (60, 300):
        (config := tmp_path / "mine.yaml").write_text(
            f"defaults: [steadybench, {{override model: custom}}, _self_]\nmodel: {{kwargs: {{mib: {mib}}}}}"
        )
        gains.append(tune("-cn", config, *words).best["gain"])
    assert gains[1] > gains[0] + 0.1


@pytest.mark.slow
def test_unlike_calls_are_refused_and_unlike_samples_are_told(tune, known):
    assert "Give scenario.method one" in tune(*known, "scenario.method=generate,forward", *FASTEST).err
    words = ("scenario.input_shapes.sequence_length=4,8", "--maximize", "forward.throughput", "--budget", "5")
    assert "favours the smallest" in tune(*known, "model.overrides.prefill_seconds=0.005", *words).out


def test_a_hopeless_point_gets_two_calls_and_its_row_says_so(tune, monkeypatch):
    monkeypatch.setattr(Heats, "play", lambda *_: signal.raise_signal(signal.SIGINT))
    for reused in ("", "2 of 2 points were screened by their stored"):
        outcome = tune(*NAP, "model.kwargs.ms=1,150", *FASTEST, "--where", "memory.peak<9GiB")
        assert outcome.fates == {"model.kwargs.ms=1": "leader", "model.kwargs.ms=150": "hopeless"}
        assert reused in outcome.err and "hopeless (#2): its first calls were over 10 times" in outcome.out
    point = outcome.answer["points"][1]
    (rank,) = store.read(Path(point["result"])).trials[0]["ranks"]
    assert (len(rank["calls"]), rank["warmup"], list(rank["memory"])) == (1, [], ["memory.peak"])
    assert point["gain"] < -9 and outcome.answer["keys"][0]["mattered"]


@pytest.mark.parametrize(
    ("fate", "interval", "advice"),
    [
        ("screened", [-0.6, -0.4], "Keep your"),
        ("out_of_bounds", [-0.6, -0.4], "That is the price"),
        ("screened", [-1, 0.1], "Run it"),
    ],
)
def test_a_leader_that_is_worse_than_the_config_is_not_advised(fate, interval, advice):
    best = Best(overrides=["a=1"], gain=-0.5, interval=interval, command=["bench"])
    tuning = Tuning(objective="forward.latency", threshold=0.05, verdict="winner", best=best)
    tuning.points, tuning.reference_is_config = [Standing(overrides=["a=1"], fate="leader")], True
    tuning.reference = Standing(overrides=[], fate=fate)
    assert summary(tuning)[1].text.startswith(advice)


def test_an_equal_point_is_not_called_the_config_and_its_command_stays_whole():
    best = Best(overrides=["a=1"], gain=0, interval=[0, 0], command=["bench", *["key=value"] * 30])
    point = Standing(overrides=["a=1"], fate="leader")
    tuning = Tuning(objective="memory.weights", threshold=0.05, verdict="tie", best=best, points=[point])
    tuning.reference, tuning.reference_is_config = point, True
    lines = [line.plain for line in document._lines(summary(tuning), 80)]
    assert lines[0] == "Tie: a=1 is as good as any." and lines[-1].endswith(" ".join(best.command))


@pytest.mark.parametrize("room", [3, 1])
@pytest.mark.slow
def test_heats_shrink_to_the_workers_that_fit(tune, monkeypatch, tmp_path, room):
    alive, enter = [], Heat.enter
    monkeypatch.setattr(Heat, "enter", lambda heat, entrant: (alive.append(len(heat.players)), enter(heat, entrant)))
    monkeypatch.setattr(cgroup, "free_memory", lambda: 2**40 * (alive[-1] < room))
    outcome = tune(*NAP, "model.kwargs.ms=2,2.1,2.2,2.3" if room > 1 else "model.kwargs.ms=2,2.1,2.2", *FASTEST)
    assert outcome.answer["verdict"] == "tie" and "fit at once" in outcome.err, outcome.out
    assert max(len(heat["sides"]) for heat in heats(outcome)) == max(2, room)
    assert {heat["mode"] == "alternating" for heat in heats(outcome)} == {room == 1}
    assert all(point["heats"] for point in outcome.answer["points"])


def test_a_stored_sweep_is_the_screen_and_an_interrupted_tune_goes_on(tune, bench, monkeypatch):
    words = (*NAP, "model.kwargs.ms=2,8")
    assert bench("-m", *words, *QUICK).code == 0
    play, left = Heats.play, iter(range(2))

    def interrupted(self, *arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        play(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Heats, "play", interrupted)
        first = tune(*words, *FASTEST)
    assert (first.code, first.answer["verdict"], first.best["overrides"]) == (130, "undecided", ["model.kwargs.ms=2"])
    assert "2 of 2 points were screened by their stored results" in first.err
    assert len(list(first.folder.glob("screen/*/result.json"))) == 1  # the config's, which no sweep has
    before = heats(first)
    second = bench(*shlex.split(first.out.partition("To go on: bench ")[2].splitlines()[0]))
    assert second.code == 0 and second.out.startswith("Winner: ms=2 takes"), second.out
    assert len(before) == 2 and heats(second)[:2] == before and "heat 1" not in second.err


def test_a_tune_that_is_interrupted_before_it_has_a_leader_is_not_complete(tune, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Screen, "run", interrupted)
    outcome = tune(*NAP, "model.kwargs.ms=2,8", *FASTEST)
    assert (outcome.code, outcome.answer["verdict"], outcome.answer["is_complete"]) == (130, "undecided", False)


def test_a_budget_that_ends_gives_the_leader_and_no_interval(tune):
    outcome = tune(*NAP, "model.kwargs.ms=1,3,5", *FASTEST, "--budget", "0.001")
    assert (outcome.code, outcome.answer["verdict"], outcome.best["interval"]) == (3, "undecided", None)
    assert "The budget ended" in outcome.out and (outcome.folder / "best.yaml").exists()


@pytest.mark.slow
def test_a_bound_on_a_percentile_gets_its_calls_and_may_leave_no_point(tune):
    assert tune(*NAP, "model.kwargs.ms=1,3", *FASTEST, "--budget", "0.001").best
    outcome = tune(*NAP, "model.kwargs.ms=1,3", "model.kwargs.stall=30", *FASTEST, "--where", "latency.p90<25ms")
    assert (outcome.code, outcome.answer["verdict"], outcome.best) == (1, "none", None)
    assert "No point keeps latency.p90<25ms" in outcome.out and not (outcome.folder / "best.yaml").exists()
    near = store.read(Path(outcome.answer["points"][0]["result"]))
    assert [len(trial["ranks"][0]["calls"]) for trial in near.trials] in ([20] * 3, [20])


@pytest.mark.slow
def test_memory_is_an_objective_too(tune):
    outcome = tune(*NAP, "model.kwargs.mib=100,0,30", "--minimize", "memory.peak")
    assert (outcome.answer["verdict"], outcome.best["overrides"]) == ("winner", ["model.kwargs.mib=0"]), outcome.out
    assert not any(side["ranks"][0]["calls"] for heat in heats(outcome) for side in heat["sides"].values())


@pytest.mark.slow
def test_points_that_run_the_same_thing_are_a_tie_without_a_heat(tune, llama):
    outcome = tune(f"backend.model={llama}", "backend.attn_implementation=null,sdpa", "--minimize", "forward.latency")
    assert (outcome.code, outcome.answer["verdict"], outcome.answer["heats"]) == (0, "tie", 0), outcome.out
    assert sorted(outcome.fates.values()) == ["leader", "same"] and outcome.best["gain"] == 0
    assert "method: forward" in (outcome.folder / "best.yaml").read_text()


@pytest.mark.slow
def test_unequal_work_is_ranked_by_throughput_against_the_first_point(tune, known):
    words = ("model.overrides.prefill_seconds=0.01", "scenario.input_shapes.batch_size=2,8")
    outcome = tune(*known, *words, "--minimize", "forward.latency", "--threshold", "100%")
    assert outcome.answer["objective"] == "forward.throughput" and not outcome.answer["reference_is_config"]
    assert outcome.best["overrides"] == ["scenario.input_shapes.batch_size=8"] and 2 < outcome.best["gain"] < 4


@pytest.mark.slow
def test_a_counted_objective_needs_no_heat_and_a_bound_turns_drift_on(tune, llama, tmp_path):
    words = (*MLP, "backend.torch_dtype=float32,bfloat16", "--minimize", "memory.weights")
    loose, tight = (tune(*words, "--where", f"quality.output_error<{most}") for most in (0.1, 1e-5))
    assert (loose.best["overrides"], loose.best["interval"]) == (["backend.torch_dtype=bfloat16"], [0.5, 0.5])
    assert (tight.best["overrides"], tight.answer["heats"]) == (["backend.torch_dtype=float32"], 0)


@pytest.mark.parametrize(
    "words, message",
    [
        (["model.kwargs.ms=1,2"], "Give one objective"),
        (["model.kwargs.ms=1,2", "--minimize", "latency", "--minimize", "memory.peak"], "Give one objective"),
        (["model.kwargs.ms=1,2", "--minimize", "throughput"], "Use --maximize throughput"),
        (["model.kwargs.ms=1,2", "--minimize", "latncy"], "Did you mean latency?"),
        (["model.kwargs.ms=1,2", "--minimize", "latency.p90"], "can be a bound"),
        (["model.kwargs.ms=1,2", "--minimize", "train.last_loss"], "how many steps ran"),
        (["model.kwargs.ms=1,2", "--maximize", "quality.accuracy"], "needs scenario=evaluation"),
        (["model.kwargs.ms=1,2", *FASTEST, "--where", "memory.peek<1GiB"], "Did you mean memory.peak?"),
        (["model.kwargs.ms=1,2", *FASTEST, "--where", "forward.latency<1s", "--where", "generate.itl<1s"], "both"),
        (["model.kwargs.ms=1,2", *FASTEST, "--where", "effective.dtyp!=float16"], "No result has the key"),
        (["model.kwargs.ms=1,2", *FASTEST, "--budget", "-1"], "--budget"),
        (["model.kwargs.ms=1,2", *FASTEST, "--screen", "1"], "--screen"),
        (["model.kwargs.ms=1,2", *FASTEST, "launcher=inline"], "launcher=process"),
        (["model.kwargs.ms=1", *FASTEST], "nothing to choose from"),
    ],
)
def test_refusals(tune, words, message):
    outcome = tune(*NAP, *words)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize("x", ["range(0,10)", "interval(0.0,9.0)", "int(interval(0,9))"])
def test_a_large_space_is_sampled_and_its_best_is_found(x):
    lines = [f"model.kwargs.x={x}", "model.kwargs.y=range(0,10)", "model.kwargs.kind=choice(a,b,c,d,e)"]
    space, seen = Space(Composer(), [*NAP, *lines, "exclude={model.kwargs.kind:d}"]), {}

    def score(choice):
        kwargs = choice.point.experiment.model.kwargs
        seen[tuple(kwargs.values())] = naps.bowl_ms(**kwargs)
        return seen[tuple(kwargs.values())]

    sampling.sample(space, 100, score)
    assert min(seen.values()) < 10.5 and len(seen) <= 100 and not any(kind == "d" for *_, kind in seen)


@pytest.mark.slow
def test_an_interval_is_tuned_from_python(tune, tmp_path, capsys):
    overrides = [*NAP, "model.kwargs.ms=tag(log,interval(2.0,30.0))", f"output_dir={tmp_path / 'out'}"]
    found = steadybench.tune(overrides=overrides, minimize="latency", threshold=0.5, screen=8)
    assert found and found.space is None and 3 <= len(found.points) <= 8 and not capsys.readouterr().out
    assert float(found.best.overrides[0].partition("=")[2]) < 3 and "of a continuous space" in repr(found)


def test_without_optuna_a_large_space_is_refused_with_the_command(tune, monkeypatch):
    monkeypatch.setattr(sampling, "find_spec", lambda name: None)
    assert "pip install optuna" in tune(*NAP, "model.kwargs.ms=range(1,200)", *FASTEST).err


def test_the_first_format_still_opens(bench, tmp_path):
    assert bench("report", SAMPLES / "tune.v1.json", "-o", tmp_path / "r.html").code == 0
    assert "Winner: " in (tmp_path / "r.html").read_text()


@pytest.mark.slow
def test_points_that_ran_stand_before_those_that_could_not(tune, llama):
    words = (f"backend.model={llama}", "quantization=onnx_int8,none,bnb_nf4", "scenario.method=forward")
    points = tune(*words, "--minimize", "memory.weights", "--where", "memory.weights<300KiB").answer["points"]
    assert [point["fate"] for point in points] == ["leader", "out_of_bounds", "unsupported"]


@pytest.mark.slow
def test_nothing_is_a_percentage_of_a_score_of_zero(tune):
    outcome = tune(*MLP, "backend.torch_dtype=float32,bfloat16", "--minimize", "quality.output_error")
    assert [(point["value"] > 0, point["gain"]) for point in outcome.answer["points"]] == [(False, 0), (True, None)]


@pytest.mark.slow
def test_a_tune_of_a_score_whose_budget_ends_says_so(tune):
    outcome = tune(
        *MLP, "backend.torch_dtype=bfloat16,float16,float32", "--minimize=quality.output_error", "--budget=0.001"
    )
    assert outcome.code == 3 and "The budget ended" in outcome.out and "resume=true" in outcome.out
