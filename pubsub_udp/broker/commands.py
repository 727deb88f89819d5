"""Named commands: passes each request to one server, once, and its reply back to the caller."""

from collections.abc import Collection
from typing import Final, NamedTuple

from pubsub_udp.broker.member import Member
from pubsub_udp.transport.listener import Peer
from pubsub_udp.wire.control import COMMAND, Code, Command, Outcome
from pubsub_udp.wire.header import Kind

MAX_OPEN_CALLS: Final = 10_000  # for each server
MAX_OPEN_BYTES: Final = 64 << 20


class _Call(NamedTuple):
    caller: Member
    caller_peer: Peer | None
    request: int
    size: int


class _Server:
    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.calls: dict[int, _Call] = {}
        self.open_bytes = 0
        self.last_call = 0


class Commands:
    def __init__(self) -> None:
        self.calls_made = 0
        self._servers: dict[Member, _Server] = {}
        self._by_name: dict[str, dict[Member, _Server]] = {}

    def served_by(self, member: Member) -> Collection[str]:
        return self._servers[member].names if member in self._servers else ()

    def offer(self, member: Member, name: str) -> None:
        server = self._servers.setdefault(member, _Server())
        server.names[name] = None
        self._by_name.setdefault(name, {})[member] = server

    def withdraw(self, member: Member, name: str) -> None:
        if server := self._by_name.get(name, {}).pop(member, None):
            del server.names[name]
            if not self._by_name[name]:
                del self._by_name[name]

    def call(self, caller: Member, command: Command, now: float) -> Outcome | None:
        """None if a server has it, and the outcome will come from there."""
        live = [
            (member.peer, server)
            for member, server in self._by_name.get(command.name, {}).items()
            if member.peer and member.peer.is_responsive(now)
        ]
        if not live:
            return Outcome(command.request, Code.NO_SERVER)
        # The least busy, and of those the one that has waited longest.
        peer, server = min(live, key=lambda pair: (len(pair[1].calls), pair[1].last_call))
        if len(server.calls) >= MAX_OPEN_CALLS or server.open_bytes >= MAX_OPEN_BYTES:
            return Outcome(command.request, Code.LIMIT, b"its servers have too many requests open")
        self.calls_made = server.last_call = self.calls_made + 1
        server.calls[self.calls_made] = _Call(caller, caller.peer, command.request, len(command.argument))
        server.open_bytes += len(command.argument)
        peer.connection.send_control(
            Kind.COMMAND, COMMAND.encode(command._replace(request=self.calls_made)), now
        )
        return None

    def reply(self, member: Member, outcome: Outcome, now: float) -> None:
        server = self._servers.get(member)
        if server and (call := server.calls.pop(outcome.request, None)):
            server.open_bytes -= call.size
            if call.caller.peer is call.caller_peer:  # else the caller has already taken it for failed
                call.caller.tell(outcome._replace(request=call.request), now)

    def fail_calls(self, member: Member, now: float) -> None:
        """No other server gets them, because this one may have run them."""
        reason = f"its server {member.name!r} was lost before it replied, and may have run it".encode()
        for number in list(self._servers[member].calls) if member in self._servers else ():
            self.reply(member, Outcome(number, Code.FAILED, reason), now)

    def remove(self, member: Member, now: float) -> None:
        self.fail_calls(member, now)
        for name in list(self.served_by(member)):
            self.withdraw(member, name)
        self._servers.pop(member, None)
