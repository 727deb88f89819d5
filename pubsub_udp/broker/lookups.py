"""Searches of history, done a slice at a time, so that a long one stops nobody else."""

from collections.abc import Callable, Hashable, Iterator
from typing import Final, NamedTuple

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.history import Step

SLICE: Final = 1000  # messages

OnFound = Callable[[str, Batch, float], None]


class _Lookup(NamedTuple):
    steps: Iterator[Step]
    on_found: OnFound
    on_done: Callable[[float], None]


class Lookups:
    def __init__(self) -> None:
        self.running: dict[Hashable, _Lookup] = {}  # they take turns

    def start(
        self, key: Hashable, steps: Iterator[Step], on_found: OnFound, on_done: Callable[[float], None]
    ) -> None:
        self.running[key] = _Lookup(steps, on_found, on_done)

    def cancel(self, key: Hashable) -> None:
        self.running.pop(key, None)

    def advance(self, now: float) -> None:
        if not self.running:
            return
        key = next(iter(self.running))
        lookup, budget = self.running.pop(key), SLICE
        for work, found in lookup.steps:
            if found:
                lookup.on_found(*found, now)
            budget -= work
            if budget <= 0:
                self.running[key] = lookup
                return
        lookup.on_done(now)
