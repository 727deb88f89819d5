"""Says how an MQTT session reaches the broker's topics.

At a lone broker or in a routed network, it calls the core (`local_backend.py`). A ring's member has only a
share of the topics, so there the session is a client of the ring (`node/ring_backend.py`). Either tries again
by itself while something is unavailable, so every answer is final.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.receipt import OnAnswer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.sink import Sink
from pubsub_udp.wire.batch import Contents, DeliveryOptions, decode_batch_head, encode_batch
from pubsub_udp.wire.control import Code, Request


class Client(Protocol):
    """This is the MQTT session, as its backend sees it."""

    @property
    def address(self) -> str: ...

    @property
    def last_heard(self) -> float: ...

    @property
    def sink(self) -> Sink: ...

    def on_opened(self, record: bytes, now: float) -> None:
        """Go on with the session's record, which is empty if there is none."""

    def on_expelled(self, code: Code, now: float) -> None:
        """Close the connection, since the broker refuses the client or has given its name to another."""

    def wake(self) -> None: ...


class Backend(Protocol):
    @property
    def is_durable(self) -> bool:
        """Return whether subscriptions and the session's record can outlive this broker."""

    @property
    def is_busy(self) -> bool:
        """Return whether the client's next packets have to wait."""

    @property
    def is_idle(self) -> bool:
        """Return whether closing now would lose nothing that the backend was given."""

    @property
    def has_failed(self) -> bool:
        """Return whether the backend can do nothing more, such as when a ring has replaced its client."""

    def unavailable_reason(self, now: float) -> str | None:
        """Return why the session's record cannot be fetched or saved at present, if that is known."""

    def open(self, now: float) -> None:
        """Take the client's name, and fetch its session's record."""

    def save(self, record: bytes, ttl: float | None, then: OnAnswer, now: float) -> None:
        """Replace the session's record. An empty one removes it."""

    def publish(self, topic: str, salt: int, batch: Batch, then: OnAnswer, now: float) -> None:
        """Publish a batch, whose stream id is derived from the salt.

        Each topic's batches keep their order.
        """

    def end_streams(self, streams: Iterable[tuple[str, int]]) -> None:
        """Note that nothing more of these streams will come, not even a repeat."""

    def submit(self, request: Request, then: OnAnswer, now: float) -> None: ...

    def leave(self, reason: str, lifetime: float, now: float) -> None:
        """End the deliveries.

        The subscriptions go on queueing for `lifetime`, and a will may still follow.
        """

    def close(self, may_repeat: bool, now: float) -> None:
        """`may_repeat` says that a later connection may publish some of the same batches."""


NewBackend = Callable[[Session, Client], Backend]


def record_batch(
    name: str,
    record: bytes,
    ttl: float | None,
    now: float,
    stream: int = 1,
    index: int = 1,
    previous: int = 0,
) -> Batch:
    """Return the retained message that holds a session's record. Only a ring looks at the three numbers."""
    handling = DeliveryOptions(None if ttl is None else round(ttl * 1e6), retain=True)
    body = encode_batch(stream, index, previous, name.encode(), Contents([record]), handling)
    return Batch(decode_batch_head(body), body, now, now)
