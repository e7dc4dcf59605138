"""The one table of metrics."""

from pathlib import Path

import pytest
from support import records

from steadybench.analysis.verdicts.criteria import Criteria
from steadybench.core.errors import ConfigError
from steadybench.core.metrics import METRICS, Definition, definition

DOCS = Path(__file__).parents[2] / "docs"


def test_every_metric_is_in_the_manual():
    manual = "".join((DOCS / page).read_text() for page in ("metrics.md", "efficiency.md", "quality.md"))
    assert [name for name in METRICS if f"{name.removeprefix('quality.')}`" not in manual] == []


def test_a_gate_accepts_every_metric_by_name_but_the_two_that_are_no_cost():
    assert "compile.latency" in Criteria.parse("5%", list(METRICS)).costs
    refused = {"train.last_loss", "serve.cached_share"}
    Criteria.parse("5%", sorted(METRICS.keys() - refused)).require_known()
    for name in refused:
        with pytest.raises(ConfigError, match="cannot be judged"):
            Criteria.parse("5%", [name]).require_known()


def test_one_row_is_enough_to_store_show_filter_sort_and_compare_a_metric(bench, tmp_path, monkeypatch):
    row = Definition("warmup.rate", "Warm-up rate", "calls/s", lambda r: [1 / r[0]["warmup"][0]], higher_is_better=True)
    monkeypatch.setitem(METRICS, row.name, row)
    for side, seconds in (("old", 0.25), ("new", 0.5)):
        records.save(tmp_path / side, [records.trial(records.rank([1.0], warmup=[seconds * k])) for k in (1, 1, 1.001)])
    assert "Warm-up rate" in bench("show", tmp_path / "old").out
    assert "4.00" in bench("show", tmp_path, "--sort", row.name, "--limit", "1").out
    assert "2.00" in bench("show", tmp_path, "--where", "warmup.rate<3").out
    assert bench("compare", tmp_path / "old", tmp_path / "new", "--metric", row.name).code == 1
    assert bench("compare", tmp_path / "new", tmp_path / "old", "--metric", row.name).code == 0


def test_an_engines_own_time_is_in_seconds_and_no_other_unknown_name_is(tmp_path):
    result = records.save(tmp_path, [records.trial(records.rank([1.0], timings={"export.latency": 2.0}))])
    assert (result.metrics["export.latency"]["unit"], result.value("export.latency")) == ("s", 2.0)
    assert definition("plugin.goodput").unit == ""
