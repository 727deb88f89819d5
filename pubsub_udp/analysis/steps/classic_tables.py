"""What the classic dialect's steps take in, and how their groups are keyed."""

from typing import Final, NamedTuple

from pubsub_udp.analysis.parcels import Notes


class ClassicPacket(NamedTuple):
    time_ns: int
    frame: int
    file: str
    src: str
    dst: str
    kind: int
    sequence: int
    topic: int
    text: bytes
    ip_id: int | None


# Key: a pair of addresses.
CLASSIC_FLOWS: Final = "classic flows"
CLASSIC_PACKETS: Final = Notes[ClassicPacket](CLASSIC_FLOWS, "packets")


class ClassicMessage(NamedTuple):
    time_ns: int  # at the client
    client: str
    from_broker: bool
    received: bool
    name: str | None
    number: int
    flight_ns: int
    resend_ns: int


# Key: a message's text, which is all that ties a classic delivery to its publication.
CLASSIC_TEXTS: Final = "classic texts"
CLASSIC_MESSAGES: Final = Notes[ClassicMessage](CLASSIC_TEXTS, "messages")
