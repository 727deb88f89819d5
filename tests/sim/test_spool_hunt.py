import pytest

from pubsub_udp.sim.hunt.trial import Trial


@pytest.mark.parametrize("seed", range(4))
def test_a_spooled_publisher_keeps_its_promises(seed):
    Trial(seed, features=["spool"]).run()
