"""Lets small records between brokers wait for each other, so that they share a datagram and its ACK.

It is used on a metered link, and on a very long and lossy one, where it pays for the bytes of the repair.
This does the job of Nagle's algorithm in TCP, but by a timer, so a lost ACK holds nothing back. A record
after a pause leaves at once. Later ones leave together, once in each interval or when they fill a datagram.
"""

from typing import Final

from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.path_size import PathSize
from pubsub_udp.transport.rtt import RttEstimator
from pubsub_udp.transport.send_channel import SendChannel

INTERVAL_SHARE: Final = 0.75  # of the lowest round trip
LONGEST_INTERVAL: Final = 0.45


class Coalescer:
    __slots__ = ("_outbound", "_path_size", "_released_at", "_rtt", "_size", "_waiting")

    def __init__(self, outbound: Outbound, path_size: PathSize, rtt: RttEstimator) -> None:
        self._outbound = outbound
        self._path_size = path_size
        self._rtt = rtt
        self._waiting: dict[SendChannel, None] = {}
        self._size = 0
        self._released_at = -NEVER

    @property
    def deadline(self) -> float:
        interval = min(INTERVAL_SHARE * self._rtt.minimum, LONGEST_INTERVAL)
        return self._released_at + interval if self._waiting else NEVER

    def add(self, channel: SendChannel, size: int) -> None:
        """Note that the channel's source has a new record of this size."""
        self._waiting[channel] = None
        self._size += size

    def release_due(self, now: float) -> None:
        if now >= self.deadline or self._size >= self._path_size.size:
            for channel in self._waiting:
                self._outbound.wake(channel)
            self._waiting, self._size, self._released_at = {}, 0, now
