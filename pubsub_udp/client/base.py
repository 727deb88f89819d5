"""What the clients of both dialects have in common, and all that the runtime asks of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pubsub_udp.client.backoff import Backoff
from pubsub_udp.client.checks import check_history
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.publisher import Publisher
from pubsub_udp.client.requests import Pending, Requests
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.errors import PubSubError
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.endpoint import Drops
from pubsub_udp.transport.node import Address, Log, Node, SendError, format_address, format_host
from pubsub_udp.transport.send_errors import SendErrors
from pubsub_udp.wire.control import DEFAULT_HISTORY, Creation

if TYPE_CHECKING:
    from pubsub_udp.client.windowed import WindowedClient


class ClientNode(Node, ABC):
    publisher: Publisher
    subscriber: Subscriber
    drops: Drops

    def __init__(self, brokers: Destination | Sequence[Address], log: Log | None = None) -> None:
        self.brokers = Destination.of(brokers)
        self.changed: set[object] = set()  # the parts that someone may be waiting on; the runtime empties it
        self.setback = Backoff(log)
        self.requests = Requests(self.changed, self.setback)
        self.failure: PubSubError | None = None  # set when the client has stopped for good
        self.on_ack: Callable[[Acknowledgement], object] | None = None
        self.port_closed = False  # the network says that nothing listens where we call
        self.has_been_answered = False
        self.send_errors = SendErrors()
        self._warn = log.warning if log else None

    @property
    @abstractmethod
    def is_connected(self) -> bool: ...

    @property
    @abstractmethod
    def is_closed(self) -> bool: ...

    @property
    def has_news(self) -> bool:
        """Whether consuming messages has left something to tell the broker."""
        return False

    def hurry(self) -> None:
        """The next poll is the last before closing, so nothing is to wait for a later one."""
        return

    @abstractmethod
    def close(self, now: float, failed: bool = False) -> None: ...

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.port_closed = True

    def send_failed(self, error: SendError, now: float) -> None:
        # Before the first answer, the error that ends the wait gives the reason.
        if self.send_errors.note(error, now) and self.has_been_answered and self._warn:
            self._warn("cannot send to %s (%s); %s", format_address(error.remote), *error.problem)

    def statistics(self) -> dict[str, Any]:
        of_a_connection = ("broker", "rtt_ms", "datagrams_sent", "datagrams_lost", "datagrams_received")
        return {"connected": self.is_connected, **dict.fromkeys(of_a_connection), **asdict(self.drops)}

    def why_silent(self) -> str:
        addresses = self._unanswered_addresses()
        errors = self.send_errors.of(addresses)
        reasons = [
            each.problem.reason + (f" for {format_address(each.remote)}" if len(addresses) > 1 else "")
            for each in errors
        ]
        if len(errors) < len(addresses):
            reasons.append(("elsewhere, " if errors else "") + self._silence())
        return "; ".join(reasons + [each.reason for each in self.brokers.lookup_problems])

    def advice(self) -> str:
        addresses = self._unanswered_addresses()
        errors = self.send_errors.of(addresses)
        cures = [each.problem.cure for each in errors]
        if len(errors) < len(addresses):
            cures.append(self._cure_for_silence())
        cures += [each.cure for each in self.brokers.lookup_problems if each.cure]
        return "; or ".join(dict.fromkeys(cures))

    def _unanswered_addresses(self) -> Sequence[Address]:
        """Returns the addresses whose silence `why_silent` has to explain."""
        return self.brokers.addresses

    def _silence(self) -> str:
        return "nothing listens there" if self.port_closed else "it does not answer"

    def _cure_for_silence(self) -> str:
        if self.has_been_answered and not self.port_closed:
            return "it answered earlier, so check the link and the broker, or allow a longer time-out"
        cure = "start one with `pubsub-udp broker`, or check the address"
        if (local := self.brokers.bound_to) is None or self.port_closed:
            return cure
        # Linux refuses to send from IPv4's loopback to another host, but from IPv6's it sends in vain.
        if local[0] == "::1" and all(each[0] != "::1" for each in self.brokers.addresses):
            return "no other machine can answer to ::1; --bind an address that it can reach, or none"
        return f"{cure}, and that its host has a route back to --bind {format_host(local)}"

    def create_topic(self, name: str, now: float, history: int | None = None) -> Pending:
        self.publisher.check_topic(name)
        if history is not None:
            self.windowed("history")
            check_history(history)
        depth = DEFAULT_HISTORY if history is None else history
        return self.requests.submit(lambda request, _: Creation(name, request, history=depth), [name], now)

    @abstractmethod
    def windowed(self, wish: str) -> "WindowedClient":
        """This client, for what only the windowed dialect can do. A classic one refuses the wish."""
