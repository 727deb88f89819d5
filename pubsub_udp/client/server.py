"""The commands that a client serves, and the requests that have come for them."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from pubsub_udp.client.requests import Pending, Requests, To
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_command
from pubsub_udp.transport.connection import Connection
from pubsub_udp.wire.control import Code, Command, Outcome, Service, encode_outcome
from pubsub_udp.wire.header import Kind


class Call(NamedTuple):
    number: int
    argument: bytes
    connection: Connection  # the broker fails a call when this is lost, so a reply goes here or nowhere

    def reply(self, code: Code, body: bytes, now: float) -> None:
        self.connection.send_control(Kind.MESSAGE, encode_outcome(Outcome(self.number, code, body)), now)


class Offer:
    def __init__(self) -> None:
        self.calls: deque[Call] = deque()


class Server:
    def __init__(self, requests: Requests, changed: set[object]) -> None:
        self.offers: dict[str, Offer] = {}
        self._requests = requests
        self._changed = changed

    def offer(self, name: str, now: float) -> Pending:
        check_command(name)
        if name in self.offers:
            raise InvalidArgument(f"this client already serves {name!r}")
        self.offers[name] = Offer()
        return self._tell(name, now)

    def withdraw(self, name: str, now: float) -> None:
        for call in self.offers.pop(name).calls:
            call.reply(Code.NO_SERVER, b"", now)
        self._tell(name, now)

    def attach(self, concerns: Callable[[To], bool], now: float) -> None:
        for name in self.offers:
            if concerns([name]):
                self._tell(name, now)

    def on_command(self, command: Command, connection: Connection, now: float) -> None:
        call = Call(command.request, command.argument, connection)
        if offer := self.offers.get(command.name):
            offer.calls.append(call)
            self._changed.add(offer)
        else:
            call.reply(Code.NO_SERVER, b"", now)

    def _tell(self, name: str, now: float) -> Pending:
        return self._requests.submit(
            lambda request, _: Service(request, name, name in self.offers), [name], now
        )
