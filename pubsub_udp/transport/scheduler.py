"""Chooses the channel that sends next on a connection.

Channels of one nice value take turns. The values share the bytes by weighted fair queueing: each has a
virtual time, which is its bytes over its weight, and the lowest goes next. So no value starves.
"""

from collections import deque
from typing import Final

from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.wire.header import CONTROL_CHANNEL

NICE_STEP: Final = 1.1  # so -20 gets 41 times the share of 19, and nobody starves
_NO_CHANNELS: Final[deque[SendChannel]] = deque(maxlen=0)  # A deque takes over 600 bytes, even when empty.


def weight_of(nice: int) -> float:
    return NICE_STEP**-nice


class _Queue:
    """Holds the scheduled channels of one nice value."""

    __slots__ = ("channels", "nice", "virtual_time", "weight")

    def __init__(self, nice: int) -> None:
        self.nice = nice
        self.weight = weight_of(nice)
        self.channels = _NO_CHANNELS
        self.virtual_time = 0.0  # bytes sent, over the weight


class ChannelScheduler:
    def __init__(self) -> None:
        self.active: list[_Queue] = []  # those that are not empty
        self._queues: dict[int, _Queue] = {}  # by nice value
        self._virtual_now = 0.0  # what the value that sent last had spent before it did

    def add(self, channel: SendChannel, first: bool = False) -> None:
        if (queue := self._queues.get(channel.nice)) is None:
            queue = self._queues[channel.nice] = _Queue(channel.nice)
        if queue.channels is _NO_CHANNELS:
            queue.channels = deque()
        if not queue.channels:
            self.active.append(queue)
            # Being idle earns no right to a burst later.
            queue.virtual_time = max(queue.virtual_time, self._virtual_now)
        if first:
            queue.channels.appendleft(channel)
        else:
            queue.channels.append(channel)

    def current(self) -> SendChannel:
        if len(self.active) == 1:
            return self.active[0].channels[0]
        return min(self.active, key=_turn_of).channels[0]

    def remove(self, current: SendChannel) -> None:
        queue = self._queues[current.nice]
        queue.channels.remove(current)
        if not queue.channels:
            self.active.remove(queue)
            if current.number == CONTROL_CHANNEL:  # It seldom sends, and an idle client should hold no deque.
                queue.channels = _NO_CHANNELS

    def on_sent(self, current: SendChannel, size: int) -> None:
        queue = self._queues[current.nice]
        if len(queue.channels) > 1:
            queue.channels.rotate(-1)
        self._virtual_now = queue.virtual_time
        queue.virtual_time += size / queue.weight

    def clear(self) -> None:
        self.active.clear()
        self._queues.clear()


def _turn_of(queue: _Queue) -> tuple[float, int]:
    return queue.virtual_time, queue.nice
