"""A stored score holds only while its data is the same."""

import pytest
from support import readers


@pytest.mark.slow
def test_changed_data_is_scored_again(bench, tmp_path):
    model = readers.save(tmp_path / "model", "BertForSequenceClassification", ["BAD", "GOOD"])
    rows = [{"text": text, "label": "GOOD"} for text in readers.sentences(4)]
    data = readers.write(tmp_path / "rows.csv", rows)
    words = (f"backend.model={model}", "scenario=evaluation", f"scenario.dataset.path={data}", "resume=true")
    first = bench(*words).ok
    assert bench(*words).ok == first
    readers.write(data, rows[:3])
    again = bench(*words)
    assert again.ok["metrics"]["quality.accuracy"]["count"] == 3 and "the data" in again.err
