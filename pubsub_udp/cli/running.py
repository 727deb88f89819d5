"""Run a verb on trio, with its log on standard error and a clean end on Ctrl-C and SIGTERM."""

import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

import trio

from pubsub_udp.cli import exits
from pubsub_udp.runtime.trio.lifetime import in_background
from pubsub_udp.text import printable

log = logging.getLogger("pubsub_udp")

# By default each of these kills a process without a word. Windows has none of them.
_HANGUP: Final = [signal.SIGHUP] if os.name == "posix" else []
_UNUSED: Final = [signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM] if os.name == "posix" else []


class _Say(logging.Handler):
    """This looks standard error up each time, because the terminals put a proxy in its place."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def say(text: str) -> None:
    """Print anything that is not data to standard error. Go on if nobody is listening."""
    with suppress(OSError):
        if sys.stderr:
            sys.stderr.write(f"{printable(text)}\n")
            sys.stderr.flush()


def run(
    job: Callable[[], Awaitable[int | None]],
    on_sigterm: Callable[[], int] = lambda: exits.INTERRUPTED,
    verbose: bool = True,
) -> int:
    """Return the exit status. `on_sigterm` gives it for a verb that is meant to run until it is stopped."""
    log.addHandler(_Say())
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    return trio.run(until_signal, job, on_sigterm)


async def until_signal(
    job: Callable[[], Awaitable[int | None]],
    on_sigterm: Callable[[], int],
    on_sighup: Callable[[], None] | None = None,
) -> int:
    """Run the job. Without `on_sighup`, SIGHUP stops it as SIGTERM does, unless `nohup` has turned it off."""
    received: list[int] = []
    scope = trio.CancelScope()

    async def watch() -> None:
        async for number in signals:
            if number in _UNUSED:
                log.warning("ignored %s; SIGTERM stops this program", signal.Signals(number).name)
            elif number in _HANGUP and on_sighup:
                on_sighup()
            else:
                received.append(number)
                scope.cancel()

    hangup = [each for each in _HANGUP if on_sighup or signal.getsignal(each) != signal.SIG_IGN]
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup, *_UNUSED) as signals:
        async with in_background(watch):
            with scope:
                return await job() or exits.DONE
    return exits.INTERRUPTED if received[0] == signal.SIGINT else on_sigterm()
