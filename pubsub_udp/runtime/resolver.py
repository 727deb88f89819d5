"""The resolver looks host names up again whenever a node dials.

Each lookup runs in a thread, so nothing waits for it.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Final

from pubsub_udp.clock import monotonic
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.addresses import LookupFailed, is_name, parse_destination
from pubsub_udp.runtime.event_loop import EventLoop, StartTask
from pubsub_udp.runtime.lookup import resolve_destination
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.node import Address, Logger, Problem

LOOKUP_PAUSE: Final = 0.75  # between two lookups of a name; a little less than between two calls
LOOKUP_TIMEOUT: Final = 30.0  # The system's resolver usually gives up sooner.
MAX_LOOKUPS: Final = 16  # at a time, which leaves most of trio's 40 threads to the application
# The start waits this long for all lookups, so that brokers are tried in order unless a lookup is slow.
WAIT_FOR_ALL: Final = 0.25

# It takes a HOST:PORT and its addresses, and returns those that the socket can reach or raises
# InvalidArgument.
Usable = Callable[[str, list[Address]], list[Address]]


@dataclass
class _Host:
    text: str
    is_name: bool
    addresses: Sequence[Address] = ()
    error: LookupFailed | InvalidArgument | None = None
    next_lookup_at: float = -math.inf  # infinite while one runs

    @property
    def is_unanswered(self) -> bool:
        return not self.addresses and self.error is None

    @property
    def has_failed_for_good(self) -> bool:
        return self.error is not None and not (isinstance(self.error, LookupFailed) and self.error.may_pass)

    @property
    def failure(self) -> LookupFailed | InvalidArgument:
        return self.error or LookupFailed.unanswered(self.text)


class ResolvedDestination(Destination):
    """This holds the addresses of one or more HOST:PORT.

    It keeps a name's last ones while its lookups fail.
    """

    def __init__(self, texts: Sequence[str], usable: Usable, resolver: "Resolver") -> None:
        super().__init__((), texts[0])
        self._log: Logger | None = None
        self._hosts = [_Host(text, is_name(parse_destination(text)[0])) for text in texts]
        self.has_names = any(host.is_name for host in self._hosts)
        self._usable = usable
        self._resolver = resolver
        self._loop = resolver.loop
        self._changed = self._loop.event()
        self._summarize()
        self.refresh()

    def refresh(self) -> bool:
        now = monotonic()
        due = [host for host in self._hosts if now >= host.next_lookup_at]
        for host in due:
            host.next_lookup_at = math.inf
            self._resolver.start_lookup(self, host)
        return bool(due)

    async def wait_for_answers(self) -> None:
        """Wait until the first lookup of each host has ended."""
        while any(host.is_unanswered for host in self._hosts):
            await self._changed.wait()

    def check_usable(self) -> None:
        """Raise if a host was found at addresses that the socket cannot call."""
        for host in self._hosts:
            if isinstance(host.error, InvalidArgument):
                raise host.error

    async def wait_for_address(self, timeout: float, log: Logger) -> None:
        """Wait for an address to call first. It fails at once if none of the hosts exists.

        From then on, failed lookups go to the log.
        """
        with self._loop.move_on_after(timeout if self.has_names else math.inf):
            with self._loop.move_on_after(WAIT_FOR_ALL):
                await self.wait_for_answers()
            while not self.addresses and not all(host.has_failed_for_good for host in self._hosts):
                self.refresh()
                with self._loop.move_on_after(LOOKUP_PAUSE):
                    await self._changed.wait()
        if not self.addresses:
            self.check_usable()
            raise self._hosts[0].failure
        self.log_failures(log)

    def log_failures(self, log: Logger) -> None:
        """Log each lookup that has failed, and from now on each that fails for a new reason."""
        self._log = log
        for host in self._hosts:
            if isinstance(host.error, LookupFailed):
                log.warning("%s", host.error)

    async def look_up(self, host: _Host) -> None:
        earlier_error = host.error
        try:
            found = None
            with self._loop.move_on_after(LOOKUP_TIMEOUT):
                found = await resolve_destination(self._loop, host.text)
            if found is None:
                raise LookupFailed.unanswered(host.text)
            host.addresses, host.error = self._usable(host.text, found), None
        except (LookupFailed, InvalidArgument) as error:
            host.error = error
        if self._log and host.error and str(host.error) != str(earlier_error):
            self._log.warning("%s", host.error)
        if host.is_name:
            host.next_lookup_at = monotonic() + LOOKUP_PAUSE
        self.lookups += 1
        self._summarize()
        self._changed.set()
        self._changed = self._loop.event()

    def _summarize(self) -> None:
        self.addresses = list(dict.fromkeys(each for host in self._hosts for each in host.addresses))
        failures = [host.failure for host in self._hosts if host.error or not host.addresses]
        self.lookup_problems = [
            each.problem if isinstance(each, LookupFailed) else Problem(str(each), "") for each in failures
        ]


class Resolver:
    """This runs one node's lookups. Each host has at most one waiting or running, which bounds the queue."""

    def __init__(self, loop: EventLoop, start_task: StartTask) -> None:
        self.loop = loop
        self.on_answer: Callable[[], None] = lambda: None  # It wakes the node.
        self._start_task = start_task
        self._limiter = loop.semaphore(MAX_LOOKUPS)

    def destination(self, texts: Sequence[str], usable: Usable) -> ResolvedDestination:
        """Return a destination whose first lookups have started. Do not wait for them."""
        return ResolvedDestination(texts, usable, self)

    def start_lookup(self, destination: ResolvedDestination, host: _Host) -> None:
        self._start_task(partial(self._look_up, destination, host))

    async def _look_up(self, destination: ResolvedDestination, host: _Host) -> None:
        async with self._limiter if host.is_name else nullcontext():
            await destination.look_up(host)
        self.on_answer()
