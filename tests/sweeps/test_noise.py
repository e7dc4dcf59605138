"""The machine's noise is one warning, however many signs of it there are."""

from support import records

BUSY = {"cores": 2, "wall": 10.0, "own": 12.0, "busy": 20.0, "stolen": 0.0, "throttled": 0.0}
DRIFTING = [1.0] * 10 + [1.5] * 10


def warnings(run):
    return [line for line in run.out.splitlines() if line.startswith("warning")]


def test_the_signs_of_noise_make_one_line_that_ends_with_the_step_for_their_cause(bench, tmp_path):
    others = [{"code": "odd", "message": "One."}, {"code": "odd", "message": "Another."}]
    rank = records.rank(DRIFTING, steady=False, cpu=BUSY, warnings=others)
    result = records.save(tmp_path, [records.trial(rank)])
    assert {notice["code"] for notice in result.warnings} == {"odd", "unsteady", "timing_drift", "busy"}
    *apart, noise = warnings(bench("show", tmp_path))
    assert apart == ["warning [odd]: One.", "warning [odd]: Another."]
    assert noise.startswith("warning [busy, unsteady, timing_drift]: The machine was noisy: other work on the cores")
    assert "0.8 of the 2 cores" in noise and noise.endswith("Stop it and run again.")


def test_a_sweep_has_one_line_for_all_its_noisy_points(bench, tmp_path):
    for seed, rank in enumerate([records.rank(DRIFTING), records.rank([1.0]), records.rank([1.0], cpu=BUSY)]):
        records.save(tmp_path, [records.trial(rank)], backend={"seed": seed})
    (noise,) = warnings(bench("show", tmp_path, "--sort", "backend.seed"))
    assert noise.startswith("warning (#1, 3) [busy, timing_drift]") and "In #3: Other work took" in noise
