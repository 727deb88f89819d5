"""Runs long work, such as a search of history or the status, a slice at a time, so that it stops nobody."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import Any, Final, TypeVar

SLICE: Final = 1000  # messages or rows
NAMES_PER_STEP: Final = 100  # `select` tests so many between two pauses.

Name = TypeVar("Name")
Result = TypeVar("Result")
Work = Generator[int, None, Result]  # It yields how many messages or rows it has dealt with.


def select(names: Sequence[Name], is_wanted: Callable[[Name], bool]) -> Iterator[Name | None]:
    """Yield the names that pass a cheap test, and None now and then, so that the caller can stop there."""
    for start in range(0, len(names), NAMES_PER_STEP):
        yield from filter(is_wanted, names[start : start + NAMES_PER_STEP])
        yield None


class BackgroundJobs:
    def __init__(self) -> None:
        self.running: dict[Hashable, tuple[Work[Any], Callable[[Any, float], None]]] = {}  # They take turns.
        self.now = 0.0  # A job reads the time of its slice here.

    def run(
        self, key: Hashable, work: Work[Result], then: Callable[[Result, float], None] = lambda *_: None
    ) -> None:
        """Start a job, and call `then` with what it returns."""
        self.running[key] = work, then

    def cancel(self, key: Hashable) -> None:
        self.running.pop(key, None)

    def finish(self, key: Hashable, now: float) -> None:
        """Do the rest of the job at once, if it is running."""
        while key in self.running:
            self._run_slice(key, now)

    def advance(self, now: float) -> None:
        if self.running:
            self._run_slice(next(iter(self.running)), now)

    def _run_slice(self, key: Hashable, now: float) -> None:
        self.now = now
        (work, then), budget = self.running.pop(key), SLICE
        try:
            while budget > 0:
                budget -= next(work)
        except StopIteration as end:
            then(end.value, now)
        else:
            self.running[key] = work, then
