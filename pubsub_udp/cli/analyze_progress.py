"""Show on standard error how far a long analysis is."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Final, TextIO

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

OnProgress = Callable[[str, float], None]

FIRST_STAGE: Final = "starting"
SHORTEST_PAUSE: Final = 10.0  # between lines in a log, and before the first: a short run stays silent
LONGEST_PAUSE: Final = 60.0


def showing_progress() -> AbstractContextManager[OnProgress]:
    """Yield a function that any thread may call with a stage's name and the part of it that is done."""
    return _bar() if sys.stderr.isatty() and Console(stderr=True).is_interactive else _lines()


@contextmanager
def _bar() -> Iterator[OnProgress]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with (
        _terminal() as terminal,
        Progress(
            *columns,
            TimeElapsedColumn(),
            console=Console(file=terminal),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as progress,
    ):
        task = progress.add_task(FIRST_STAGE, total=None)
        # A task that reaches its total has its clock stopped for good, and more stages may follow.
        yield lambda stage, done: progress.update(task, description=stage, total=1, completed=min(done, 0.99))


def _terminal() -> AbstractContextManager[TextIO]:
    """Give the bar a descriptor of its own, because descriptor 2 points to Java's log while Spark starts."""
    encoding = sys.stderr.encoding
    return (
        open(os.dup(2), "w", encoding=encoding) if sys.stderr is sys.__stderr__ else nullcontext(sys.stderr)
    )


@contextmanager
def _lines() -> Iterator[OnProgress]:
    """Print progress lines even while nothing advances, so that a log shows where a run is stuck."""
    started, finished = time.monotonic(), threading.Event()
    state = FIRST_STAGE

    def note(stage: str, done: float) -> None:
        nonlocal state
        state = f"{stage}, {done:.0%}"

    def write_lines() -> None:
        elapsed = 0.0
        while not finished.wait(min(max(elapsed / 5, SHORTEST_PAUSE), LONGEST_PAUSE)):
            elapsed = time.monotonic() - started
            click.echo(f"progress: {state}, after {elapsed:.0f} s", err=True)

    writer = threading.Thread(target=write_lines, daemon=True)
    writer.start()
    try:
        yield note
    finally:
        finished.set()
        writer.join()
