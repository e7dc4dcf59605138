"""A share above 100% is neither stored nor shown."""

import json

import pytest
from support import records


def trial(*latencies, **changes):
    """A call of one second is at the limit."""
    phases = {"forward": {"flops": 1e9, "weight_bytes": 1e6, "cache_bytes": 0}}
    work = {"phases": phases, "dtype": "float32", "limits": {"flops": 1e9, "bandwidth": 1e9, "busy": False}}
    return records.trial(records.rank(latencies, work=work, **changes))


@pytest.mark.parametrize(
    "trials",
    [
        [trial(0.4, 0.4)],
        [trial(2, 2, 0.9)],
        [trial(2), trial(0.9, unavailable={"efficiency.mfu": "this machine's limit is unknown"})],
    ],
)
def test_a_limit_that_any_call_beat_is_unknown(bench, tmp_path, trials):
    stored = json.loads(records.save(tmp_path, trials).path.read_text())["metrics"]
    assert stored["efficiency.mfu"]["value"] is None and stored["efficiency.flops"]["value"] > 0
    shown = bench("show", tmp_path).out
    assert "MFU is unavailable, because this machine's limit is unknown" in shown and "% MFU" not in shown


def test_an_interval_ends_at_the_limit(tmp_path):
    share = records.save(tmp_path, [trial(1.1), trial(1.5)]).metrics["efficiency.mfu"]
    assert share["interval"][0] < share["value"] < share["interval"][1] == 1


def test_an_older_file_loses_its_share_above_the_limit(bench, tmp_path):
    path = records.save(tmp_path / "a", [trial(0.386)]).path
    data = json.loads(path.read_text())
    data["metrics"]["efficiency.mfu"] = {"unit": "share", "value": 2.59, "count": 1, "mean": 2.59}
    data["warnings"] = [{"code": "above_limit", "message": "MFU is 259%: the model beat the probe."}]
    path.write_text(json.dumps(data))
    records.save(tmp_path / "b", [trial(2)])
    alone, table = bench("show", path).out, bench("show", tmp_path).out
    assert "limit is unknown" in alone and "50.0%" in table and "259%" not in alone + table
    assert json.loads(bench("show", path, "-f", "json").out)[0]["metrics"]["efficiency.mfu"]["value"] is None
