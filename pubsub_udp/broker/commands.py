"""Named commands: passes each request to one server, once, and its reply back to the caller."""

from collections.abc import Collection
from typing import Final

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.federation import Reply
from pubsub_udp.broker.member import Member
from pubsub_udp.wire.control import COMMAND, Code, Command, Outcome
from pubsub_udp.wire.header import Kind

MAX_OPEN_CALLS: Final = 10_000  # for each server, and each link
MAX_OPEN_BYTES: Final = 64 << 20


class OpenCalls:
    """The requests that were passed to one server or over one link, each with the way back."""

    def __init__(self) -> None:
        self.replies: dict[int, tuple[Reply, int]] = {}
        self._bytes = 0
        self._last_number = 0

    def add(self, reply: Reply, size: int, now: float) -> int | None:
        """The number to pass it on under. None if it has been refused."""
        if len(self.replies) >= MAX_OPEN_CALLS or self._bytes >= MAX_OPEN_BYTES:
            reply(Outcome(0, Code.LIMIT, b"its servers have too many requests open"), now)
            return None
        self._last_number += 1
        self.replies[self._last_number] = reply, size
        self._bytes += size
        return self._last_number

    def reply(self, outcome: Outcome, now: float) -> None:
        if outcome.request in self.replies:
            reply, size = self.replies.pop(outcome.request)
            self._bytes -= size
            reply(outcome, now)

    def fail(self, reason: str, now: float) -> None:
        """No other server gets them, because they may have run."""
        for number in list(self.replies):
            self.reply(Outcome(number, Code.FAILED, reason.encode()), now)


class _Server:
    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.calls = OpenCalls()
        self.last_call = 0


class Commands:
    def __init__(self, exchange: Exchange) -> None:
        self.calls_made = 0
        self._exchange = exchange
        self._servers: dict[Member, _Server] = {}
        self._by_name: dict[str, dict[Member, _Server]] = {}

    def served_by(self, member: Member) -> Collection[str]:
        return self._servers[member].names if member in self._servers else ()

    def offer(self, member: Member, name: str) -> None:
        server = self._servers.setdefault(member, _Server())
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

    def call(self, caller: str, command: Command, reply: Reply, now: float) -> bool:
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
        if (number := server.calls.add(reply, len(command.argument), now)) is not None:
            self.calls_made = server.last_call = self.calls_made + 1
            peer.connection.send_control(Kind.COMMAND, COMMAND.encode(command._replace(request=number)), now)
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
