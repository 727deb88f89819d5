"""An outgoing topic is the source of a publisher's channel, wherever its messages wait."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mypy_extensions import mypyc_attr

from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Record
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.wire.control import Creation


@mypyc_attr(allow_interpreted_subclasses=True)
class OutgoingTopic(ABC):
    creation: Creation  # This names its next channel.

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.channel: SendChannel | None = None
        self.connection: Connection | None = None  # the channel's
        self.nice = 0  # the priority of its next channel
        self.is_refused = False  # It was refused since the last confirmation, so its ACKs are no progress.
        self.confirmed = 0
        self.used_at = 0.0
        self.weight = 0  # of all that is unconfirmed
        self.filters: Sequence[Filter] = ()  # what it has advertised; none means all
        self.has_holes = False  # whether a subscriber may rightly get only some of its messages

    @property
    @abstractmethod
    def published(self) -> int:
        """Return what `confirmed` will be once all its messages are confirmed."""

    @abstractmethod
    def take(self, now: float) -> Record | None:
        """Return the next batch to send."""

    @abstractmethod
    def rewind(self) -> None:
        """Make `take` begin again with the first unconfirmed message."""

    def delivered(self, record: Record, now: float) -> None:  # noqa: B027 (No subclass does more.)
        """Keep the batch, because an ACK is not a confirmation."""

    def restrict(self, filters: Sequence[Filter], has_strength: bool) -> None:
        """Note what the client has advertised for the topic."""
        self.filters = filters
        self.has_holes |= has_strength
