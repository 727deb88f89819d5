import numpy as np
import pytest

from pubsub_udp.analysis.histogram import Histogram


@pytest.mark.parametrize("seed", range(5))
def test_merged_percentiles_are_within_half_a_percent_and_the_maximum_is_exact(seed):
    samples = np.random.default_rng(seed).lognormal(14, 2, 10_000).astype(np.int64)
    summary = Histogram.merged(map(Histogram.of, np.split(samples, 10))).summary_ms()
    for percent in (50, 90, 99):
        exact = np.percentile(samples, percent, method="inverted_cdf") / 1e6
        assert summary[f"p{percent}"] == pytest.approx(exact, rel=0.005)
    assert summary["max"] == samples.max() / 1e6


def test_no_samples_give_no_figures():
    assert Histogram.of(np.zeros(0, np.int64)).summary_ms() is None
