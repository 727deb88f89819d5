"""Passes each request for a named command to one server, once, and its reply back to the caller."""

from collections.abc import Callable, Collection
from typing import Final

from pubsub_udp.broker.cluster import ServiceEvent
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Then
from pubsub_udp.broker.session import Session
from pubsub_udp.wire.control import Code, Command, Outcome
from pubsub_udp.wire.deadlines import ttl_until

MAX_OPEN_CALLS: Final = 10_000  # for each server, and each link
MAX_OPEN_BYTES: Final = 64 << 20
TOO_LATE: Final = Outcome(0, Code.FAILED, b"it did not reach its server in time, and was not run")


class OpenCalls:
    """The requests that were passed to one server or over one link, each with the way back."""

    def __init__(self) -> None:
        self.replies: dict[int, tuple[OpenRequest, int]] = {}
        self._bytes = 0
        self._last_number = 0

    def pass_on(self, request: OpenRequest, size: int, send: Callable[[int, int], Then], now: float) -> bool:
        """Send the request, or refuse it and return False.

        `send` gets a new number and the time to live, and returns a function that cancels the request.
        """
        if not request.is_wanted(now):
            request.reply(TOO_LATE, now)
            return False
        if len(self.replies) >= MAX_OPEN_CALLS or self._bytes >= MAX_OPEN_BYTES:
            request.reply(Outcome(0, Code.LIMIT, b"its servers have too many requests open"), now)
            return False
        number = self._last_number = self._last_number + 1
        self.replies[number] = request, size
        self._bytes += size
        request.on_cancel = send(number, ttl_until(request.deadline, now))
        return True

    def reply(self, outcome: Outcome, now: float) -> None:
        if outcome.request in self.replies:
            request, size = self.replies.pop(outcome.request)
            self._bytes -= size
            request.reply(outcome, now)

    def fail(self, reason: str, now: float) -> None:
        """Fail and cancel them all. No other server gets them, because they may have run."""
        for number, (request, _) in list(self.replies.items()):
            request.cancel(now)
            self.reply(Outcome(number, Code.FAILED, reason.encode()), now)


class _Server:
    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.calls = OpenCalls()
        self.last_call = 0


class Commands:
    def __init__(self, context: Context) -> None:
        self.calls_made = 0
        self._context = context
        self._servers: dict[Session, _Server] = {}
        self._by_name: dict[str, dict[Session, _Server]] = {}

    def served_by(self, session: Session) -> Collection[str]:
        return self._servers[session].names if session in self._servers else ()

    def offer(self, session: Session, name: str) -> None:
        server = self._servers.setdefault(session, _Server())
        if name not in server.names:
            server.names[name] = None
            self._by_name.setdefault(name, {})[session] = server
            self._context.events.notify(ServiceEvent(session.name, name, True))

    def withdraw(self, session: Session, name: str) -> None:
        if server := self._by_name.get(name, {}).pop(session, None):
            del server.names[name]
            if not self._by_name[name]:
                del self._by_name[name]
            self._context.events.notify(ServiceEvent(session.name, name, False))

    def call(self, caller: str, command: Command, request: OpenRequest, now: float) -> bool:
        """Pass the request to a client that serves it, or return False if there is none here."""
        live = [
            (session.name, session.connection, server)
            for session, server in self._by_name.get(command.name, {}).items()
            if session.connection and session.connection.is_responsive(now)
        ]
        if not live:
            return False
        # Take the least busy server, and of those the one that has waited longest.
        name, connection, server = min(live, key=lambda each: (len(each[2].calls.replies), each[2].last_call))

        def send(number: int, ttl_us: int) -> Then:
            return connection.send_command(command._replace(request=number, ttl_us=ttl_us), now)

        if server.calls.pass_on(request, len(command.argument), send, now):
            self.calls_made = server.last_call = self.calls_made + 1
            self._context.trace.note("delivered", "request", command.name, client=caller, to=name)
        return True

    def reply(self, session: Session, outcome: Outcome, now: float) -> None:
        if session in self._servers:
            self._servers[session].calls.reply(outcome, now)

    def fail_calls(self, session: Session, now: float) -> None:
        if session in self._servers:
            reason = f"its server {session.name!r} was lost before it replied, and may have run it"
            self._servers[session].calls.fail(reason, now)

    def remove(self, session: Session, now: float) -> None:
        self.fail_calls(session, now)
        for name in list(self.served_by(session)):
            self.withdraw(session, name)
        self._servers.pop(session, None)
