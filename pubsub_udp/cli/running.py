"""Runs a verb on trio, with its log on standard error and a clean end on Ctrl-C and SIGTERM."""

import logging
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from pubsub_udp.cli import exits
from pubsub_udp.runtime.lifetime import in_background
from pubsub_udp.text import printable


class _Say(logging.Handler):
    """Looks standard error up each time, because the terminals put a proxy in its place."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def say(text: str) -> None:
    """For everything that is not data. Nobody listening is no reason to stop."""
    with suppress(BrokenPipeError):
        if sys.stderr:
            sys.stderr.write(f"{printable(text)}\n")
            sys.stderr.flush()


def run(
    job: Callable[[], Awaitable[int | None]],
    on_sigterm: Callable[[], int] = lambda: exits.INTERRUPTED,
    verbose: bool = True,
) -> int:
    """Returns the exit status. `on_sigterm` gives it for a verb that is meant to run until it is stopped."""
    log = logging.getLogger("pubsub_udp")
    log.addHandler(_Say())
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    return trio.run(_until_signal, job, on_sigterm)


async def _until_signal(job: Callable[[], Awaitable[int | None]], on_sigterm: Callable[[], int]) -> int:
    received: list[int] = []
    scope = trio.CancelScope()

    async def watch() -> None:
        async for number in signals:
            received.append(number)
            scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with in_background(watch):
            with scope:
                return await job() or exits.DONE
    return on_sigterm() if received[0] == signal.SIGTERM else exits.INTERRUPTED
