"""In the demo's incident, one of two subscribers is behind a link that turns too narrow for a while."""

from dataclasses import replace
from typing import Final

import trio

from pubsub_udp import PubSubError, Subscription, connect
from pubsub_udp.cli.demo_readings import PATIENCE
from pubsub_udp.runtime.trio.lifetime import plain_nursery
from pubsub_udp.runtime.trio.relay import open_relay
from pubsub_udp.sim.faults import Faults

RATE: Final = 100  # messages a second
VICTIM, BYSTANDER = "archive", "dashboard"
START, LENGTH, SECONDS = 1, 3, 5
SHARE: Final = 0.7  # of the traffic, which the narrow link carries

_SIZE: Final = 500
_OVERHEAD: Final = 50  # of a datagram, roughly
_LINK: Final = Faults(delay=0.01, queue_time=5)
_NARROW: Final = replace(_LINK, bandwidth=SHARE * 8 * RATE * (_SIZE + _OVERHEAD))


async def stage_incident(broker: str) -> None:
    async def receive(subscription: Subscription) -> None:
        for _ in range(SECONDS * RATE):
            await anext(subscription)

    with trio.move_on_after(PATIENCE) as waiting:
        async with (
            open_relay("127.0.0.1:0", broker, _LINK) as relay,
            connect(relay.address, name=VICTIM, timeout=PATIENCE) as victim,
            connect(broker, name=BYSTANDER, timeout=PATIENCE) as bystander,
            connect(broker, name="sensor", timeout=PATIENCE) as publisher,
            plain_nursery(PubSubError) as nursery,
        ):
            for subscriber in (victim, bystander):
                nursery.start_soon(receive, await subscriber.subscribe("sensors/gate"))
            start = trio.current_time()
            for number in range(SECONDS * RATE):
                await trio.sleep_until(start + number / RATE)
                relay.to_clients.faults = _NARROW if START <= number / RATE < START + LENGTH else _LINK
                await publisher.publish("sensors/gate", bytes(_SIZE))
    if waiting.cancelled_caught:
        raise PubSubError(f"the subscribers did not get everything within {PATIENCE:g} s")
