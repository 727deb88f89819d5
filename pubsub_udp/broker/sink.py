"""What a front end gives the core, so that the core can reach a client without knowing its protocol."""

from collections.abc import Iterable
from typing import Protocol

from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.receipt import Then
from pubsub_udp.wire.control import Code, Command


class Sink(Protocol):
    """The one way out of the core. Messages wait in the core's queues until a sink takes them."""

    def offer(self, queue: DeliveryQueue) -> None:
        """Note that the queue may have something new.

        The sink calls `queue.take` later, never from here, and `queue.acknowledge` once the client has it.
        """

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        """Forget the queue. It has ended, or will be offered to the client's next connection."""

    def is_responsive(self, now: float) -> bool:
        """Return whether the client is still heard from. Publishers wait only for such a client."""

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        """Return whether the client has consumed from these queues since the last call about them."""


class ClientConnection(Sink, Protocol):
    """The sink of a client that holds a name at the broker, and so has presence, a will and commands."""

    @property
    def address(self) -> str: ...

    @property
    def opened_at(self) -> float:
        """Return when the handshake began, so that a delayed one cannot replace a later one."""

    @property
    def away_at(self) -> float:
        """Return when the client counts as away, unless it is heard from before."""

    @property
    def last_heard(self) -> float:
        """Return when anything last came from the client, be it only a heartbeat."""

    @property
    def round_trip(self) -> float: ...

    @property
    def has_too_many_replies(self) -> bool:
        """Return whether so many replies are unacknowledged that no long one may be added."""

    def send_command(self, command: Command, now: float) -> Then:
        """Pass a request to the client that serves it, and return a function that cancels it."""

    def send_ring_view(self, view: bytes, now: float) -> None:
        """Tell the client who the ring's members are, so that it can find each topic's owner."""

    def close(self, code: Code | None, now: float) -> None:
        """Close the connection with a reason, or with None drop it without a word."""

    def on_detached(self) -> None:
        """Pass nothing more to the core, because the session has left this connection."""
