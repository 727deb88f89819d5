"""Every system is given the same job, and its clients report to the benchmark in the same way."""

import gc
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from operator import length_hint
from typing import Any, NamedTuple

PATIENCE = 120


class Link(NamedTuple):
    """A link is the same in each direction. Times are in seconds."""

    round_trip: float
    loss: float = 0
    burst: float = 1  # the mean number of packets lost in a row
    bandwidth: float = 20e6

    @property
    def queue(self) -> float:
        return self.round_trip


@dataclass(frozen=True)
class Job:
    count: int
    size: int = 64
    topics: int = 1  # taken in turn
    subscribers: int = 1  # connections, all in one process
    rate: float = 0  # messages a second; 0 is a flood

    def topic_names(self) -> list[str]:
        return [f"bench/{number:04}" for number in range(self.topics)]

    def messages(self) -> list[tuple[str, bytes]]:
        payloads = (number.to_bytes(8).ljust(self.size, b".") for number in range(self.count))
        messages = list(zip(islice(cycle(self.topic_names()), self.count), payloads, strict=True))
        gc.freeze()  # Otherwise each system's garbage collections would be charged with going through them.
        return messages


class Tally:
    """This tracks how far a client's process is. Arrivals are read off the iterators, so counting is free."""

    def __init__(self) -> None:
        self.times: list[float] = []  # of each departure or arrival, in a paced job
        self.numbers: list[int] = []  # of the messages that have come, where some may be lost or repeated
        self._lists: list[tuple[int, Iterator[Any]]] = []

    def expect(self, items: list[Any]) -> Iterator[Any]:
        self._lists.append((len(items), iter(items)))
        gc.freeze()  # as for the messages
        return self._lists[-1][1]

    def report(self, event: str) -> None:
        taken = sum(count - length_hint(rest) for count, rest in self._lists)
        say(event, taken=taken, times=self.times, numbers=self.numbers)


def say(event: str, **figures: object) -> None:
    line = memoryview(json.dumps({"event": event, "at": time.monotonic(), **figures}).encode() + b"\n")
    while line:  # not through sys.stdout, which a signal handler may not enter twice
        line = line[os.write(1, line) :]


def await_cue() -> float:
    """Wait until the benchmark names the time to start, and return it. A parent that has died ends this."""
    return float(sys.stdin.readline() or sys.exit())


def schedule(job: Job, start: float) -> Iterator[float]:
    """Yield how long to sleep before each message of a paced job."""
    for number in range(job.count):
        yield max(0.0, start + (number + 1) / job.rate - time.monotonic())


def mismatch(got: bytes) -> AssertionError:
    return AssertionError(f"a message is damaged, repeated or out of order; it starts with {got[:24]!r}")
