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


class Turns:
    def __init__(self) -> None:
        self.rounds: dict[int, deque[SendChannel]] = {}  # by nice value; none is empty
        self._spent: dict[int, float] = {}  # bytes sent, over the weight
        self._clock = 0.0  # what the value that sent last had spent before it did

    def add(self, channel: SendChannel, first: bool = False) -> None:
        if channel.nice not in self.rounds:
            self.rounds[channel.nice] = deque()
            # Being idle earns no right to a burst later.
            self._spent[channel.nice] = max(self._spent.get(channel.nice, 0.0), self._clock)
        if first:
            self.rounds[channel.nice].appendleft(channel)
        else:
            self.rounds[channel.nice].append(channel)

    def current(self) -> SendChannel:
        if len(self.rounds) == 1:
            return next(iter(self.rounds.values()))[0]
        return self.rounds[min(self.rounds, key=lambda nice: (self._spent[nice], nice))][0]

    def remove(self, current: SendChannel) -> None:
        channels = self.rounds[current.nice]
        channels.remove(current)
        if not channels:
            del self.rounds[current.nice]

    def pass_on(self, current: SendChannel, size: int) -> None:
        self.rounds[current.nice].rotate(-1)
        self._clock = self._spent[current.nice]
        self._spent[current.nice] += size / weight_of(current.nice)

    def clear(self) -> None:
        self.rounds.clear()
