"""Named commands: passes each request to one server, once, and its reply back to the caller."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.session import Member
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.control import CANCEL, COMMAND, Code, Command, Outcome
from pubsub_udp.wire.deadlines import ttl_until
from pubsub_udp.wire.header import Kind

MAX_OPEN_CALLS: Final = 10_000  # for each server, and each link
MAX_OPEN_BYTES: Final = 64 << 20
TOO_LATE: Final = Outcome(0, Code.FAILED, b"it did not reach its server in time, and was not run")


class OpenCalls:
    """The requests that were passed to one server or over one link, each with the way back."""

    def __init__(self, send_cancel: Callable[[int, float], object]) -> None:
        self._send_cancel = send_cancel
        self.replies: dict[int, tuple[OpenRequest, int]] = {}
        self._bytes = 0
        self._last_number = 0

    def pass_on(
        self, request: OpenRequest, size: int, send: Callable[[int, int], Record], now: float
    ) -> bool:
        """Call `send` with a new number and the time to live. Return False if it is refused instead."""
        if not request.is_wanted(now):
            request.reply(TOO_LATE, now)
            return False
        if len(self.replies) >= MAX_OPEN_CALLS or self._bytes >= MAX_OPEN_BYTES:
            request.reply(Outcome(0, Code.LIMIT, b"its servers have too many requests open"), now)
            return False
        number = self._last_number = self._last_number + 1
        self.replies[number] = request, size
        self._bytes += size
        ttl_us = ttl_until(request.deadline, now)
        record = send(number, ttl_us)

        def cancel(now: float) -> None:
            record.expire(ttl_us)
            self._send_cancel(number, now)

        request.on_cancel = cancel
        return True

    def reply(self, outcome: Outcome, now: float) -> None:
        if outcome.request in self.replies:
            request, size = self.replies.pop(outcome.request)
            self._bytes -= size
            request.reply(outcome, now)

    def fail(self, reason: str, now: float) -> None:
        """No other server gets them, because they may have run. Those that have not must not start later."""
        for number, (request, _) in list(self.replies.items()):
            request.cancel(now)
            self.reply(Outcome(number, Code.FAILED, reason.encode()), now)


class _Server:
    def __init__(self, member: Member) -> None:
        self.names: dict[str, None] = {}
        self.calls = OpenCalls(partial(_send_cancel, member))
        self.last_call = 0


def _send_cancel(server: Member, number: int, now: float) -> None:
    if server.peer:
        server.peer.connection.send_control(Kind.COMMAND, COMMAND.encode(Command(number, CANCEL)), now)


class Commands:
    def __init__(self, exchange: Exchange) -> None:
        self.calls_made = 0
        self._exchange = exchange
        self._servers: dict[Member, _Server] = {}
        self._by_name: dict[str, dict[Member, _Server]] = {}

    def served_by(self, member: Member) -> Collection[str]:
        return self._servers[member].names if member in self._servers else ()

    def offer(self, member: Member, name: str) -> None:
        server = self._servers.setdefault(member, _Server(member))
        if name not in server.names:
            server.names[name] = None
            self._by_name.setdefault(name, {})[member] = server
            self._exchange.federation.on_offer(member, name, True)

    def withdraw(self, member: Member, name: str) -> None:
        if server := self._by_name.get(name, {}).pop(member, None):
            del server.names[name]
            if not self._by_name[name]:
                del self._by_name[name]
            self._exchange.federation.on_offer(member, name, False)

    def call(self, caller: str, command: Command, request: OpenRequest, now: float) -> bool:
        """False if no client here serves it."""
        live = [
            (member.name, member.peer, server)
            for member, server in self._by_name.get(command.name, {}).items()
            if member.peer and member.peer.is_responsive(now)
        ]
        if not live:
            return False
        # The least busy, and of those the one that has waited longest.
        name, peer, server = min(live, key=lambda each: (len(each[2].calls.replies), each[2].last_call))

        def send(number: int, ttl_us: int) -> Record:
            body = COMMAND.encode(command._replace(request=number, ttl_us=ttl_us))
            return peer.connection.send_control(Kind.COMMAND, body, now)

        if server.calls.pass_on(request, len(command.argument), send, now):
            self.calls_made = server.last_call = self.calls_made + 1
            self._exchange.trace.note("delivered", "request", command.name, client=caller, to=name)
        return True

    def reply(self, member: Member, outcome: Outcome, now: float) -> None:
        if member in self._servers:
            self._servers[member].calls.reply(outcome, now)

    def fail_calls(self, member: Member, now: float) -> None:
        if member in self._servers:
            reason = f"its server {member.name!r} was lost before it replied, and may have run it"
            self._servers[member].calls.fail(reason, now)

    def remove(self, member: Member, now: float) -> None:
        self.fail_calls(member, now)
        for name in list(self.served_by(member)):
            self.withdraw(member, name)
        self._servers.pop(member, None)
