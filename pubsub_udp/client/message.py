"""A client hands these values to its application."""

from typing import NamedTuple

from msgspec import Struct, field

from pubsub_udp.wire.attributes import Attributes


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
