import numpy as np
import pytest

from pubsub_udp.analysis.clock_offset import ClockOffset, Delays

SECOND, MILLISECOND = 10**9, 10**6
TIMES = 1_700_000_000 * SECOND + np.arange(3600) * SECOND


@pytest.mark.parametrize("drift", [0, 1e-4, -5e-5])
@pytest.mark.parametrize("queued", [slice(0), slice(600), slice(1000, 1600), slice(3000, None)])
def test_neither_drift_nor_a_long_queue_moves_the_offset(drift, queued):
    offset = 7 * SECOND + ((TIMES - TIMES[0]) * drift).astype(np.int64)
    there, back = 20 * MILLISECOND + np.random.default_rng(0).integers(0, MILLISECOND, (2, len(TIMES)))
    there[queued] += 500 * MILLISECOND
    fit = ClockOffset(Delays(TIMES, there + offset), Delays(TIMES, back - offset), 0.1)
    low, high = fit.bounds_ns(TIMES)
    assert fit.drift == pytest.approx(drift, abs=1e-7)
    assert np.abs((low + high) // 2 - offset).max() < 2 * MILLISECOND
    assert (low < offset).all() and (offset < high).all()


def test_one_delay_each_way_gives_an_offset_without_drift():
    fit = ClockOffset(Delays(TIMES[:1], np.array([130])), Delays(TIMES[1:2], np.array([-70])), 0.1)
    assert (fit.start_offset_ns, fit.uncertainty_ns, fit.drift) == (100, 30, 0)
