"""Defines windowed packets and datagrams as they are decoded, from the long form or from the compact one."""

from typing import Final, NamedTuple

from pubsub_udp.wire.header import UNNUMBERED, Kind

LAST_ACK_KIND: Final = int(Kind.NAK)
IS_COMPACT: Final = 0x100  # among a decoded packet's flags; it is not on the wire


class Packet(NamedTuple):
    kind: int
    topic: int
    sequence: int
    flags: int
    age_us: int
    offset: int  # of `body` in its record
    total: int  # the record's size
    body: bytes


class Datagram(NamedTuple):
    connection: int
    number: int
    from_listener: bool
    packets: list[Packet]
    size: int
    run_length: int = 1  # above 1, this stands for that many consecutive datagrams of one record
    stamp: int | None = None
    compact: bytes = b""  # the whole datagram if it is compact, since a repair symbol may cover it


def may_be_sequenced(kind: int) -> bool:
    return kind > LAST_ACK_KIND and kind not in UNNUMBERED
