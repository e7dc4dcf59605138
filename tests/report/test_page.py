"""The report in a real browser."""

import csv
import io
import json

import pytest
from support import records
from support.browser import chromium, visiting
from support.sweeps import MIB, save_point

from steadybench.analysis.verdicts.verdict import Comparison, Verdict

HOSTILE = '=1+1</script><script>throw 1</script><img src=x onerror="throw 2"><a href="x">|[bold]&lt;'


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def report_of(bench, tmp_path):
    def write(folder):
        assert bench("report", folder, "-o", tmp_path / "report.html").code == 0
        return tmp_path / "report.html"

    return write


def save_verdict(root, point="", candidate="backend.seed=1"):
    found = {"point": point, "threshold": 0.05, "baseline": 1, "candidate": 1, "unit": "s"}
    slower = Comparison(metric="forward.latency", change=0.1, interval=[0.07, 0.12], verdict="regression", **found)
    rate = Comparison(metric="forward.throughput", change=0.01, **found | {"point": "another"})
    (root / "verdict.json").write_text(json.dumps(Verdict("", candidate, [slower, rate]).to_dict()))


def test_it_sorts_filters_and_draws_with_no_network(browser, report_of, tmp_path):
    for dtype, latency, peak in (("float32", 0.009, 900), ("bfloat16", 0.100, 400), ("float16", 0.200, 500)):
        for batch in (1, 2):
            save_point(tmp_path, latency * batch, peak * MIB, batch, backend={"torch_dtype": dtype})
    records.save(tmp_path, [], ("crashed", "It broke."), backend={"torch_dtype": "auto"})
    save_verdict(tmp_path)
    with visiting(browser, report_of(tmp_path)) as visit:
        page = visit.page
        sections = page.locator("section").evaluate_all("all => all.map(section => section.id)")
        assert sections == ["verdict-1", "points", "scaling", "fronts", "point", "failures", "environment"]
        assert "It broke." in page.text_content("#failures")

        heading = page.get_by_role("button", name="Latency", exact=True)
        heading.press("Enter")
        assert visit.column("Latency") == ["9.00 ms", "18.0 ms", "100 ms", "200 ms", "200 ms", "400 ms", ""]
        heading.press("Enter")
        assert visit.column("Latency")[::5] == ["400 ms", "9.00 ms"] and visit.column("Status")[-1] == "crashed"

        fronts = [trace for trace in visit.traces("#fronts .chart") if trace.get("meta") == "front"]
        assert [(front["x"], front["y"]) for front in fronts] == [([9, 100], [900, 400]), ([18, 200], [900, 400])]
        gate = page.locator(".gate").evaluate("chart => [chart.data[0].error_x, chart.layout.shapes.map(s => s.x0)]")
        assert (gate[0]["arrayminus"], gate[0]["array"]) == (pytest.approx([0.03]), pytest.approx([0.02]))
        assert gate[1] == [0.05, 0.05, -0.05, -0.05]

        page.get_by_label("Search").fill("float16")
        page.get_by_label("Peak process memory at most").fill("450")
        assert visit.column("torch_dtype") == ["bfloat16"] * 2
        page.wait_for_function("() => document.querySelector('#scaling .chart').data.length === 1")
        assert visit.traces("#scaling .chart")[0]["y"] == [100, 200]
        page.locator("#filters select").first.select_option(label="2")
        assert visit.column("Latency") == ["200 ms"]

        page.locator("#table a").press("Enter")
        page.wait_for_selector("#detail >> text=batch 2")
        warm, timed = visit.traces("[data-chart=timeline]")
        assert (warm["y"], timed["y"]) == ([9000, 400], [200] * 10)

        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth === 360")
        assert (visit.errors, visit.requests) == ([], [])


def test_names_and_errors_stay_text_everywhere(bench, browser, report_of, tmp_path):
    notice = {"code": "odd", "message": HOSTILE}
    for batch in (1, 2):
        save_point(tmp_path, 0.01, batch=batch, model=HOSTILE[:40], rank={"warnings": [notice]})
    save_point(tmp_path, 0.02, model="<b>x</b>|[bold]")
    records.save(tmp_path, [], ("error", f"{HOSTILE}\x1b[31m"))
    save_verdict(tmp_path, "<b>x</b>", HOSTILE)

    table, markdown, sheet = (bench("show", tmp_path, "--format", kind).out for kind in ("table", "markdown", "csv"))
    assert HOSTILE in table and "\x1b" not in table
    assert r"| &lt;b&gt;x&lt;/b&gt;\|\[bold\] |" in markdown and "<" not in markdown
    rows = list(csv.DictReader(io.StringIO(sheet)))
    assert f"'{HOSTILE[:40]}" in [row["model.name_or_path"] for row in rows]
    assert any(row["error"].startswith(f"'{HOSTILE}") for row in rows)

    with visiting(browser, report_of(tmp_path)) as visit:
        page = visit.page
        assert set(visit.column("model")) == {HOSTILE[:40], "<b>x</b>|[bold]", "some/model"}
        assert all(HOSTILE in page.text_content(part) for part in ("#failures", "#warnings", "#verdict-1"))
        assert "model=<b>x</b>|[bold]" in page.locator("#scaling .legendtext").all_text_contents()
        assert "<b>x</b>|[bold]" in page.locator("#scaling .xtick").all_text_contents()
        assert page.locator(".gate .annotation-text").first.text_content().startswith("<b>x</b>")
        chart = page.locator("#fronts .chart")
        chart.evaluate("c => Plotly.Fx.hover(c, [{curveNumber: c.data.findIndex(t => t.x[0] === 20), pointNumber: 0}])")
        assert "model=<b>x</b>|[bold]" in chart.locator(".hovertext").text_content()
        page.locator("#point select").select_option(index=3)
        assert HOSTILE in page.text_content("#detail")
        assert (page.locator("script").count(), page.locator("img, svg a").count()) == (3, 0)
        assert (visit.errors, visit.requests) == ([], [])
