"""The server tracks the commands that a client serves, and the calls that have come for them."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final
from weakref import WeakValueDictionary

from pubsub_udp.client.requests import PendingRequest, Requests, RequestTarget
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_command
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import CANCEL, OUTCOME, Code, Command, Outcome, Service
from pubsub_udp.wire.deadlines import deadline_of
from pubsub_udp.wire.header import Kind

TOO_LATE: Final = b"it could not be started in time, and was not run"


@dataclass
class Call:
    number: int
    argument: bytes
    connection: Connection  # The broker fails the call when this is lost, so the reply goes nowhere else.
    deadline: float  # when its caller gives up

    def is_late(self, now: float) -> bool:
        return now >= self.deadline

    def reply(self, code: Code, body: bytes, now: float) -> None:
        self.connection.send_control(Kind.MESSAGE, OUTCOME.encode(Outcome(self.number, code, body)), now)


class Offer:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque()


class Server:
    def __init__(self, requests: Requests, changed: set[object]) -> None:
        self.offers: dict[str, Offer] = {}
        self._requests = requests
        self._changed = changed
        self._calls: WeakValueDictionary[tuple[Connection, int], Call] = WeakValueDictionary()

    def offer(self, name: str, now: float) -> PendingRequest:
        check_command(name)
        if name in self.offers:
            raise InvalidArgument(f"this client already serves {name!r}")
        self.offers[name] = Offer()
        return self._send_update(name, now)

    def withdraw(self, name: str, now: float) -> None:
        for call in self.offers.pop(name).calls:
            call.reply(Code.NO_SERVER, b"", now)
        self._send_update(name, now)

    def attach(self, is_affected: Callable[[RequestTarget], bool], now: float) -> None:
        for name in self.offers:
            if is_affected([name]):
                self._send_update(name, now)

    def detach(self, connection: Connection) -> None:
        """Expire a lost connection's calls. The broker has failed them, so those that wait must not start."""
        for call in list(self._calls.values()):
            if call.connection is connection:
                call.deadline = -NEVER

    def on_command(self, command: Command, connection: Connection, born: float, now: float) -> None:
        if command.name == CANCEL:
            if cancelled := self._calls.get((connection, command.request)):
                cancelled.deadline = -NEVER
            return
        call = Call(command.request, command.argument, connection, deadline_of(command.ttl_us, born))
        if call.is_late(now):
            call.reply(Code.FAILED, TOO_LATE, now)
        elif offer := self.offers.get(command.name):
            self._calls[connection, call.number] = call
            offer.calls.append(call)
            self._changed.add(offer)
        else:
            call.reply(Code.NO_SERVER, b"", now)

    def _send_update(self, name: str, now: float) -> PendingRequest:
        return self._requests.submit(
            lambda request, _: Service(request, name, name in self.offers), [name], now
        )
