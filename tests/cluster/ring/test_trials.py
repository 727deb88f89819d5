import pytest

from pubsub_udp.sim.ring_trial import RingTrial


@pytest.mark.parametrize("seed", range(8))
def test_crashes_restarts_joins_and_partitions_lose_and_repeat_nothing(seed):
    RingTrial(seed).run()
