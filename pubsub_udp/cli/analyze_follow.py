"""`analyze --follow` prints verdicts as they come, until it is told to stop."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Final

import click

from pubsub_udp.analysis.following.query import follow
from pubsub_udp.analysis.results import Figures
from pubsub_udp.cli.analyze_terminal import Terminal
from pubsub_udp.text import printable

INTERVAL: Final = 10.0
_STOPPING: Final = (signal.SIGINT, signal.SIGTERM)


def follow_folder(
    folder: str,
    checkpoint: str | None,
    out: Path | None,
    interval: float | None,
    as_json: bool,
    **options: Any,
) -> dict[str, Any]:
    """Return the report on all that was read."""

    def tell(status: str, verdict: Figures, files: list[Figures]) -> None:
        if as_json:
            click.echo(json.dumps({"status": status, **verdict}))
        else:
            Terminal(all_rows=True).announce(status, verdict, files)

    def on_start() -> None:
        stack.enter_context(_stopped_by_a_signal(stop))
        click.echo(printable(f"following {folder}; Ctrl-C ends it, and prints the totals"), err=True)

    stop = threading.Event()
    with ExitStack() as stack:
        return follow(
            folder,
            checkpoint,
            out,
            interval or INTERVAL,
            on_start=on_start,
            on_verdict=tell,
            stop=stop,
            **options,
        )


@contextmanager
def _stopped_by_a_signal(stop: threading.Event) -> Iterator[None]:
    """The first signal lets the query read what is there. A second one has its usual effect."""

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        restore()
        threading.Thread(target=stop.set).start()  # This thread may hold the event's lock.

    handlers = {number: signal.signal(number, on_signal) for number in _STOPPING}
    try:
        yield
    finally:
        restore()
