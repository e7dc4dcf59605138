"""The first release stored in clear the secrets that it did not know."""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path

import pytest
from support.sweeps import save_point

import steadybench
from steadybench.core import redact

SECRET = "Zq81-x93Kd0aa"


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    monkeypatch.setattr(redact, "_seen", set())


def save_in_clear(root, variables, **others):
    """As the first release would have, with these in `launcher.env` beside the harmless `others`."""
    path = save_point(root, 0.01, trials=3, launcher={"env": others}).path
    data = json.loads(path.read_text())
    for name, value in variables.items():
        data["config"]["launcher"]["env"][name] = data["settings"][f"launcher.env.{name}"] = value
        data["command"].append(f"launcher.env.{name}={value}")
    data["warnings"].append({"code": "library", "message": f"denied for {SECRET}"})
    path.write_text(json.dumps(data))


def page_of(bench, folder, output):
    """With its packed data in plain."""
    assert bench("report", folder, "-o", output).code == 0
    html = output.read_text()
    packed = re.search(r">\s*(eJ[\w+/=]+)\s*<", html)[1]
    return html + zlib.decompress(base64.b64decode(packed)).decode()


@pytest.mark.parametrize(
    "variables", [{"PGPASSWORD": SECRET}, {"SOURCE": f"https://{SECRET}@example.com/a", "DB_PASS": "q7z!"}]
)
def test_no_reader_shows_them(bench, tmp_path, variables):
    old, new, summary = tmp_path / "old", tmp_path / "new", tmp_path / "summary.md"
    save_in_clear(old, variables)
    save_point(new, 0.01, trials=3)

    def compared():
        return bench("compare", old, new, "--markdown", summary).out + summary.read_text()

    def shown():
        return "".join(bench("show", old, "-f", form).out for form in ("table", "markdown", "csv", "json"))

    for read in (compared, shown, lambda: page_of(bench, old, tmp_path / "r.html"), lambda: steadybench.records(old)):
        redact._seen.clear()
        text = str(read())
        assert text and SECRET not in text and "q7z!" not in text
    assert f"denied for {redact.MASK}" in shown()


def test_the_report_of_a_stored_verdict_does_not_show_them(bench, tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "samples/verdict.v1.json", tmp_path / "verdict.json"))
    difference = {"point": "SmolLM2-135M", "key": "launcher.env.PGPASSWORD", "baseline": None, "candidate": SECRET}
    changes = {"candidate": f"launcher.env.PGPASSWORD={SECRET}", "differences": [difference]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    page = page_of(bench, path, tmp_path / "r.html")
    assert "PGPASSWORD" in page and SECRET not in page


def test_compare_pairs_them_with_todays_results_of_the_same_settings(bench, tmp_path):
    for mode in ("a", "b"):  # so that `launcher.env` alone tells the points apart
        save_in_clear(tmp_path / "old", {"PGPASSWORD": SECRET}, MODE=mode)
        save_point(tmp_path / "new", 0.01, trials=3, launcher={"env": {"MODE": mode, "PGPASSWORD": SECRET}})
    redact._seen.clear()
    bench("compare", tmp_path / "old", tmp_path / "new", "--json", tmp_path / "v.json")
    verdict = json.loads((tmp_path / "v.json").read_text())
    assert sorted(point["point"] for point in verdict["points"]) == ["launcher.env.MODE=a", "launcher.env.MODE=b"]
    assert not verdict["failures"] and not verdict["differences"]
