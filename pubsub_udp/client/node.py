"""The runtime and the simulator drive a client of either dialect through `ClientNode`.

`WindowedClient` and `ClassicClient` satisfy it without a common base class. Each is built from the same
parts: a `Publisher`, a `Subscriber`, its `Requests` and its `Reachability`.
"""

from collections.abc import Callable
from typing import Any, Protocol

from pubsub_udp.client.base_publisher import AnyPublisher
from pubsub_udp.client.message import Acknowledgement
from pubsub_udp.client.requests import PendingRequest, Requests
from pubsub_udp.client.subscriber import Subscriber
from pubsub_udp.client.unavailability import UnavailabilityTracker
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.errors import PubSubError
from pubsub_udp.transport.node import Node


class ClientNode(Node, Protocol):
    subscriber: Subscriber
    requests: Requests
    unavailability: UnavailabilityTracker
    changed: set[object]  # A part adds itself when a task may be waiting on it. The runtime empties the set.
    failure: PubSubError | None  # This is set when the client has stopped for good.
    key_refusal: PubSubError | None  # Only a spooled client outlasts this, and calls again.
    on_ack: Callable[[Acknowledgement], object] | None

    @property
    def publisher(self) -> AnyPublisher: ...

    @property
    def is_connected(self) -> bool: ...

    @property
    def is_closed(self) -> bool: ...

    @property
    def has_output(self) -> bool:
        """Return whether consuming messages has left something to send to the broker."""

    def unthrottle(self) -> None:
        """Make the next poll send all that it can, because it is the last one before closing."""

    def close(self, now: float, failed: bool = False) -> None: ...

    def create_topic(self, name: str, now: float, history: int | None = None) -> PendingRequest: ...

    def statistics(self) -> dict[str, Any]: ...

    def why_silent(self) -> str:
        """Return why no broker answers, for the text of an error."""

    def advice(self) -> str:
        """Return what the user can do about the reason that `why_silent` gives."""

    def windowed(self, feature: str) -> WindowedClient:
        """Return this client for a feature that only the windowed dialect has. A classic client raises."""
