"""What this broker's publishers have sent in the last seconds.

The far side of a cut may notice it first, and then takes subscriptions that we do not hear of. What we
confirm until we notice it too has to be kept for them as well.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.peering import RemoteAdvertisement


class Parcel(NamedTuple):
    topic: str
    batch: Batch
    serial: int
    supplies: Sequence[
        RemoteAdvertisement
    ]  # they stay advertised while it is kept, or no subscription would lead here


class Lately:
    """The replay buffer holds the same batches, so this costs little."""

    def __init__(self, settings: BrokerSettings, span: Callable[[], float]) -> None:
        self.span = span
        self.overflowed_at = -NEVER  # the arrival of the last batch that was dropped for want of room
        self._max_bytes = min(settings.replay_bytes, settings.queue_bytes)
        self._bytes = 0
        self._parcels: deque[Parcel] = deque()

    def add(self, parcel: Parcel) -> None:
        self._parcels.append(parcel)
        self._bytes += parcel.batch.weight
        while self._bytes > self._max_bytes:
            self.overflowed_at = max(self.overflowed_at, self._parcels[0].batch.arrived)
            self._drop_oldest()

    def expire(self, now: float) -> None:
        while self._parcels and self._parcels[0].batch.arrived < now - self.span():
            self._drop_oldest()

    def take(self, now: float) -> deque[Parcel]:
        self.expire(now)
        parcels, self._parcels, self._bytes = self._parcels, deque(), 0
        return parcels

    def _drop_oldest(self) -> None:
        self._bytes -= self._parcels.popleft().batch.weight
