import math

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from steadybench.core import stats

TIMES = st.lists(st.floats(1e-6, 1e3), min_size=1, max_size=150)


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.9999])
def test_t_agrees_with_scipy(confidence):
    for df in (1, 2, 3, 4, 9, 30, 201):
        assert stats.t_critical(confidence, df) == pytest.approx(scipy.stats.t.ppf((1 + confidence) / 2, df), rel=1e-6)


@given(TIMES)
def test_a_summary_agrees_with_numpy(times):
    summary = stats.summarize(times)
    assert summary["value"] == pytest.approx(np.median(times))
    for rank in (10, 90, 95, 99):
        if f"p{rank}" in summary:
            assert summary[f"p{rank}"] == pytest.approx(np.percentile(times, rank))


def test_there_is_no_p99_of_ten_samples():
    assert {"p90", "p95", "p99"} & stats.summarize(range(1, 11)).keys() == {"p90"}
    assert "p99" in stats.summarize(range(1, 101))
    assert stats.summarize([3.0]) == {"value": 3.0, "count": 1, "mean": 3.0}


def test_intervals_cover_the_truth_95_times_in_100():
    random = np.random.default_rng(0)
    intervals = [stats.geometric_interval(np.exp(random.normal(1, 0.2, 4)).tolist()) for _ in range(2000)]
    assert np.mean([low < math.e < high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)
    pairs = [(random.normal(0, 1, 4).tolist(), random.normal(2, 3, 6).tolist()) for _ in range(2000)]
    assert 0.94 < np.mean([low < 2 < high for low, high in (stats.difference_interval(*p) for p in pairs)]) < 0.98


def test_steadiness_is_about_level_and_not_scatter():
    random = np.random.default_rng(1)
    noisy = [(0.01 * np.exp(random.normal(0, 0.15, 60))).tolist() for _ in range(200)]
    assert np.mean([stats.is_steady(times) for times in noisy]) > 0.85
    # Its coefficient of variation over the last ten calls is 3%, which the usual rule would pass.
    assert not stats.is_steady([0.1 * 0.99**call for call in range(30)])


def test_drift_is_told_from_noise():
    random = np.random.default_rng(2)
    flat = [np.exp(random.normal(0, 0.1, 60)).tolist() for _ in range(200)]
    assert np.mean([stats.drift(times) is not None for times in flat]) < 0.05
    assert stats.drift([1.0] * 10 + [1.1] * 10 + [1.3] * 10) == pytest.approx(0.3)
