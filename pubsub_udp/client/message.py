"""A client hands these values to its application."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import astuple

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.wire.attributes import Attributes
from pubsub_udp.wire.control import MessageState

Settle = Callable[[int, MessageState], None]  # It takes a message's index.


class Message(Struct, gc=False):
    """A subscriber receives these.

    It is a msgspec Struct, since nothing else is cheap enough to make a million times a second.
    """

    topic: str
    payload: bytes
    publisher: str
    index: int  # from 1, for each run of a publisher and each topic
    time: float  # when it was published, in seconds since the epoch by the subscriber's clock
    attributes: Attributes = field(default_factory=dict)
    missed: int = 0  # this stream's messages that were lost just before this one
    stream: int = 0  # This is a random id of the publisher's run on this topic.
    time_uncertain: bool = False  # The publisher's clock was wrong, so `time` is a guess.
    deliveries: int = 1  # A group counts how often it has delivered the message.
    retained: bool = False  # It is the topic's retained message, from before the subscription.

    @property
    def id(self) -> str:
        """Return an id that is the same in every delivery of this message, and differs between messages."""
        return f"{self.stream:016x}-{self.index}"

    def ack(self) -> None:
        """Say that the message is dealt with. Any thread may call this."""
        self._settle_as(MessageState.ACKNOWLEDGED)

    def nak(self) -> None:
        """Give the message back, so that it is delivered again. Any thread may call this."""
        self._settle_as(MessageState.REJECTED)

    def _settle_as(self, state: MessageState) -> None:
        raise InvalidArgument(
            "only a subscription with ack='manual' takes acknowledgements, and not from a copy of its message"
        )


class ManualMessage(Message, gc=False):
    """A subscription with `ack="manual"` yields these."""

    settle: Settle = field(default=lambda index, state: None)

    def _settle_as(self, state: MessageState) -> None:
        self.settle(self.index, state)

    def __repr__(self) -> str:
        return repr(self._plain())

    def __reduce__(self) -> tuple[type[Message], tuple[object, ...]]:
        """Pickle it as a plain message, since only this process can acknowledge it."""
        return Message, astuple(self._plain())

    def _plain(self) -> Message:
        return Message(*astuple(self)[:-1])


class Gap(NamedTuple):
    topic: str  # the subscription's patterns, if the gap is not one topic's
    publisher: str | None
    reason: str
    count: int | None  # type: ignore[assignment]  # None where it cannot be known

    def __str__(self) -> str:
        if self.count == 0:
            return f"{self.topic!r}: {self.reason}"
        amount = "may have missed messages" if self.count is None else f"missed {self.count} message(s)"
        source = f" from {self.publisher!r}" if self.publisher else ""
        return f"{amount}{source} on {self.topic!r}: {self.reason}"


class Acknowledgement(NamedTuple):
    """This reports the broker's ACK of a request or a publication."""

    kind: str  # such as "CREATION"
    sequence: int
    round_trip: float  # seconds since it was first sent, including any retransmission
