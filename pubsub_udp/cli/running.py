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
    on_sighup: Callable[[], None] | None = None,
) -> int:
    """Return the exit status. `on_sigterm` gives it for a verb that is meant to run until it is stopped.

    Without `on_sighup`, SIGHUP stops the verb as SIGTERM does, unless `nohup` has turned it off.
    """
    log = logging.getLogger("pubsub_udp")
    log.addHandler(_Say())
    log.setLevel(logging.INFO if verbose else logging.WARNING)
    return trio.run(_until_signal, job, on_sigterm, on_sighup)


async def _until_signal(
    job: Callable[[], Awaitable[int | None]],
    on_sigterm: Callable[[], int],
    on_sighup: Callable[[], None] | None,
) -> int:
    received: list[int] = []
    scope = trio.CancelScope()

    async def watch() -> None:
        async for number in signals:
            if number in _UNUSED:
                say(f"ignored {signal.Signals(number).name}; SIGTERM stops this program")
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
