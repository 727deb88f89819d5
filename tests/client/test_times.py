import pytest

from pubsub_udp.client.stream import DELAY_STEP
from tests.traffic import pair


@pytest.mark.parametrize("interval", [DELAY_STEP / 7, DELAY_STEP * 0.9, DELAY_STEP * 3])
def test_messages_that_leave_in_one_batch_keep_their_times_to_within_a_step(interval):
    world, publisher, reader = pair()
    offsets = [interval * number for number in range(100)]
    world.run_for(1)
    for offset in offsets:
        assert publisher.node.publisher.publish("t", b"", None, world.now - 0.5 + offset, None, None)
    publisher.publish("other", [b""])  # has the world look at the node
    world.run_for(1)
    times = [message.time - reader.messages[0].time for message in reader.messages]
    assert times == sorted(times)
    assert times == pytest.approx(offsets, abs=DELAY_STEP * 1.02)
