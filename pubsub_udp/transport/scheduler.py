"""Chooses the channel that sends next on a connection.

Channels of one nice value take turns. The values share the bytes by weighted fair queueing: each has a
virtual time, which is its bytes over its weight, and the lowest goes next. So no value starves.
"""

from collections import deque
from typing import Final

from pubsub_udp.transport.send_channel import SendChannel

NICE_STEP: Final = 1.1  # so -20 gets 41 times the share of 19, and nobody starves


def weight_of(nice: int) -> float:
    return NICE_STEP**-nice


class ChannelScheduler:
    def __init__(self) -> None:
        self.queues: dict[int, deque[SendChannel]] = {}  # by nice value; none is empty
        self._virtual_times: dict[int, float] = {}  # bytes sent, over the weight
        self._virtual_now = 0.0  # what the value that sent last had spent before it did

    def add(self, channel: SendChannel, first: bool = False) -> None:
        if channel.nice not in self.queues:
            self.queues[channel.nice] = deque()
            # Being idle earns no right to a burst later.
            self._virtual_times[channel.nice] = max(
                self._virtual_times.get(channel.nice, 0.0), self._virtual_now
            )
        if first:
            self.queues[channel.nice].appendleft(channel)
        else:
            self.queues[channel.nice].append(channel)

    def current(self) -> SendChannel:
        if len(self.queues) == 1:
            return next(iter(self.queues.values()))[0]
        return self.queues[min(self.queues, key=lambda nice: (self._virtual_times[nice], nice))][0]

    def remove(self, current: SendChannel) -> None:
        channels = self.queues[current.nice]
        channels.remove(current)
        if not channels:
            del self.queues[current.nice]

    def on_sent(self, current: SendChannel, size: int) -> None:
        self.queues[current.nice].rotate(-1)
        self._virtual_now = self._virtual_times[current.nice]
        self._virtual_times[current.nice] += size / weight_of(current.nice)

    def clear(self) -> None:
        self.queues.clear()
