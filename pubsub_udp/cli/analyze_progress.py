"""Shows on standard error how far a long analysis is."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

OnProgress = Callable[[str, float], None]

FIRST_STAGE: Final = "starting"
SHORTEST_PAUSE: Final = 10.0  # between lines in a log, and before the first: a short run stays silent
LONGEST_PAUSE: Final = 60.0


def showing_progress() -> AbstractContextManager[OnProgress]:
    """Gives a function to call, from any thread, with a stage's name and the part of it that is done."""
    console = Console(stderr=True)
    return _bar(console) if sys.stderr.isatty() and console.is_interactive else _lines()


@contextmanager
def _bar(console: Console) -> Iterator[OnProgress]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(FIRST_STAGE, total=None)
        # A task that reaches its total has its clock stopped for good, and more stages may follow.
        yield lambda stage, done: progress.update(task, description=stage, total=1, completed=min(done, 0.99))


@contextmanager
def _lines() -> Iterator[OnProgress]:
    """Lines keep coming while nothing advances, so that a log shows where a run is stuck."""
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
