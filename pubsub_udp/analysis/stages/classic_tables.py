"""Defines what the classic dialect's stages read, and how their groups are keyed."""

from typing import Final, NamedTuple

from pubsub_udp.analysis.tables import Grouping, RowTable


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


# The keys are the fingerprints of two addresses, in order.
CLASSIC_FLOWS: Final = Grouping("classic_flows", ("one", "other"))
CLASSIC_PACKETS: Final = RowTable(CLASSIC_FLOWS, "packets", ClassicPacket)


class ClassicMessage(NamedTuple):
    time_ns: int  # at the client
    client: str
    from_broker: bool
    received: bool
    name: str | None
    number: int
    flight_ns: int
    resend_ns: int


# The keys are fingerprints. A text is all that ties a classic delivery to its publication.
CLASSIC_TEXTS: Final = Grouping("classic_texts", ("text", "broker"))
CLASSIC_MESSAGES: Final = RowTable(CLASSIC_TEXTS, "messages", ClassicMessage)
