"""Runs long work, such as a search of history or the status, a slice at a time, so that it stops nobody."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, Final, NamedTuple, TypeVar

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.history import Step

SLICE: Final = 1000  # messages or rows
SKIMMED: Final = 100  # names that `select` tests between two steps

Name = TypeVar("Name")
Result = TypeVar("Result")
Work = Generator[int, None, Result]  # it yields how many messages or rows it has dealt with
OnFound = Callable[[str, Batch, float], None]


def select(names: Sequence[Name], is_wanted: Callable[[Name], bool]) -> Iterator[Name | None]:
    """Yield the names that pass a cheap test, and None now and then, so that the caller can stop there."""
    for start in range(0, len(names), SKIMMED):
        yield from filter(is_wanted, names[start : start + SKIMMED])
        yield None


class _Lookup(NamedTuple):
    work: Work[Any]
    then: Callable[[Any, float], None]


class BackgroundJobs:
    def __init__(self) -> None:
        self.running: dict[Hashable, _Lookup] = {}  # they take turns
        self._now = 0.0

    def run(self, key: Hashable, work: Work[Result], then: Callable[[Result, float], None]) -> None:
        """Call `then` with what the work returns."""
        self.running[key] = _Lookup(work, then)

    def start(
        self, key: Hashable, steps: Iterator[Step], on_found: OnFound, on_done: Callable[[float], None]
    ) -> None:
        """Run a search of history, and pass on each batch as it is found."""
        self.run(key, self._search(steps, on_found), lambda _, now: on_done(now))

    def cancel(self, key: Hashable) -> None:
        self.running.pop(key, None)

    def finish(self, key: Hashable, now: float) -> None:
        """Do the rest of the work at once, if it is running."""
        while key in self.running:
            self._run_slice(key, now)

    def advance(self, now: float) -> None:
        if self.running:
            self._run_slice(next(iter(self.running)), now)

    def _run_slice(self, key: Hashable, now: float) -> None:
        self._now = now
        lookup, budget = self.running.pop(key), SLICE
        try:
            while budget > 0:
                budget -= next(lookup.work)
        except StopIteration as end:
            lookup.then(end.value, now)
        else:
            self.running[key] = lookup

    def _search(self, steps: Iterator[Step], on_found: OnFound) -> Work[None]:
        for work, found in steps:
            if found:
                on_found(*found, self._now)
            yield work
