"""The demo sends the same readings with and without repair at the same time, and checks and times each."""

from time import monotonic
from typing import Final

import trio

from pubsub_udp import PubSubError, Subscription, connect
from pubsub_udp.runtime.trio.lifetime import plain_nursery

MODES: Final = ("off", "auto")
RATE: Final = 200  # readings a second: slow enough that each travels in a datagram of its own
PATIENCE: Final = 60.0


def client_names(repair: str) -> tuple[str, str]:
    return f"pub-{repair}", f"sub-{repair}"


async def exchange_readings(broker: str, count: int, latencies: dict[str, list[float]]) -> None:
    """Fill `latencies` with the seconds that each reading took, by the mode of repair."""
    async with plain_nursery(PubSubError) as nursery:
        for repair in MODES:
            nursery.start_soon(_exchange, broker, count, repair, latencies.setdefault(repair, []))


async def _exchange(broker: str, count: int, repair: str, latencies: list[float]) -> None:
    async def receive(subscription: Subscription) -> None:
        for number in range(count):
            with trio.move_on_after(PATIENCE) as waiting:
                message = await anext(subscription)
            if waiting.cancelled_caught:
                raise PubSubError(f"the subscriber got nothing for {PATIENCE:g} s")
            if message.payload != _reading(number):
                raise PubSubError("what the subscriber got differs from what was published")
            latencies.append(monotonic() - departures[number])

    departures: list[float] = []
    topic, (publisher_name, subscriber_name) = f"sensors/{repair}", client_names(repair)
    async with (
        connect(broker, name=subscriber_name, repair=repair, timeout=PATIENCE) as subscriber,
        connect(broker, name=publisher_name, repair=repair, timeout=PATIENCE) as publisher,
        plain_nursery(PubSubError) as nursery,
    ):
        nursery.start_soon(receive, await subscriber.subscribe(topic))
        start = trio.current_time()
        for number in range(count):
            await trio.sleep_until(start + number / RATE)
            departures.append(monotonic())
            await publisher.publish(topic, _reading(number))


def _reading(number: int) -> bytes:
    return b"reading %012d" % (number + 1)
