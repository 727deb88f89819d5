"""Defines windowed packets and datagrams as they are decoded, from the long form or from the compact one."""

from dataclasses import dataclass
from typing import Final

from pubsub_udp.wire.header import UNNUMBERED, Kind

LAST_ACK_KIND: Final = int(Kind.NAK)
IS_COMPACT: Final = 0x100  # among a decoded packet's flags; it is not on the wire


@dataclass(init=False, slots=True)
class Packet:
    kind: int
    topic: int
    sequence: int
    flags: int
    age_us: int
    offset: int  # of `body` in its record
    total: int  # the record's size
    body: bytes

    def __init__(
        self,
        kind: int,
        topic: int,
        sequence: int,
        flags: int,
        age_us: int,
        offset: int,
        total: int,
        body: bytes,
    ) -> None:
        self.kind, self.topic, self.sequence = kind, topic, sequence
        self.flags, self.age_us = flags, age_us
        self.offset, self.total, self.body = offset, total, body


@dataclass(init=False, slots=True)
class Datagram:
    connection: int
    number: int
    from_listener: bool
    packets: list[Packet]
    size: int
    run_length: int  # above 1, this stands for that many consecutive datagrams of one record
    stamp: int | None
    compact: bytes  # the whole datagram if it is compact, since a repair symbol may cover it

    def __init__(
        self,
        connection: int,
        number: int,
        from_listener: bool,
        packets: list[Packet],
        size: int,
        run_length: int = 1,
        stamp: int | None = None,
        compact: bytes = b"",
    ) -> None:
        self.connection, self.number, self.from_listener = connection, number, from_listener
        self.packets, self.size, self.run_length = packets, size, run_length
        self.stamp, self.compact = stamp, compact


def may_be_sequenced(kind: int) -> bool:
    return kind > LAST_ACK_KIND and kind not in UNNUMBERED
