"""What each step takes in, and how its groups are keyed.

A *view* is one file's sight of one pair of addresses. Times and order compare only within a view.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.decoding.reader import SplitTotals
from pubsub_udp.analysis.parcels import Notes, Rows
from pubsub_udp.capture.columns import Column

# Datagram numbers and record sequences are cut into blocks, so that a busy connection is many groups.
# A block also gets the near end of its neighbour, to see the reordering and waiting that cross the border.
BLOCK: Final = 1 << 16
OVERLAP: Final = 1 << 12

# Key: connection, from_listener, block of datagram numbers. Numbers count from the block's start.
NUMBERING: Final = "numbering"
SIGHTINGS: Final = Rows(
    NUMBERING, "sightings", number="i4", view="i8", offset="i8", time_ns="i8", resent="?", hides_packets="?"
)
ACKS: Final = Rows(NUMBERING, "acks", number="i4", view="i8", prompt_ns="i8", holes="i8", duplicated="u4")
ACK_RANGES: Final = Rows(NUMBERING, "ranges", floor="i4", start="i4", end="i4")
_PIECE: Final = {
    "start": "i4",
    "end": "i4",
    "size": "i4",
    "stream": "i8",  # 0 unless the piece shows which messages its record holds
    "first": "i8",
    "last": "i8",
    "skipped": "i8",  # indices between the batch's `previous` and `first`
    "kind": "i1",
}
PIECE_COLUMNS: Final = tuple(_PIECE)
SENT_PIECES: Final = Rows(NUMBERING, "pieces", number="i4", topic="u4", sequence="i8", age_us="i8", **_PIECE)

# Key: connection, topic number, block of sequences towards a subscriber. Sequences count from its start.
RECORDS: Final = "records"
PIECES: Final = Rows(RECORDS, "pieces", sequence="i4", fate="i1", time_ns="i8", born_ns="i8", **_PIECE)
DELAYS: Final = Rows(RECORDS, "delays", sequence="i4", place="i4", delay_us="i8")
NOT_ARRIVED: Final = 0
NOT_REPORTED: Final = 1  # the ACKs in the capture passed it without a word
ARRIVED: Final = 2


class AckTotals(NamedTuple):
    largest: int
    holes: int
    duplicated: int


class BlockTally(NamedTuple):
    """One block of one link. Its *head* runs from the lowest number seen up to `first_ack`."""

    block: int
    from_listener: bool
    lowest: int
    highest: int
    seen: int
    seen_above_last_ack: int
    missed: int
    missed_below_lowest: int
    retransmitted: int
    reordered: int
    hides_packets: bool
    first_ack: AckTotals | None
    last_ack: AckTotals | None
    head_unconfirmed: int
    head_unconfirmed_holes: int


class Addresses(NamedTuple):
    time_ns: int
    client: str
    listener: str


class Unnumbered(NamedTuple):
    time_ns: int
    kind: int
    number: int
    from_listener: bool
    name: str | None
    instance: int | None
    verdict: int | None


class ChannelName(NamedTuple):
    from_listener: bool
    topic: int
    name: str
    subscription: int


# Key: connection. A `mark` is a sequence: the row holds if no record at or below it is outstanding.
CONNECTIONS: Final = "connections"
BLOCK_TALLIES: Final = Notes[BlockTally](CONNECTIONS, "blocks")
ADDRESSES: Final = Notes[Addresses](CONNECTIONS, "addresses")
UNNUMBERED_PACKETS: Final = Notes[Unnumbered](CONNECTIONS, "unnumbered")
CHANNEL_NAMES: Final = Notes[ChannelName](CONNECTIONS, "names")
HALF_TRIPS: Final = Rows(CONNECTIONS, "halves", view="i8", from_listener="?", ns="i8", weight="i8")
PUBLISHED_SPANS: Final = Rows(CONNECTIONS, "published", topic="u4", stream="i8", first="i8", last="i8")
CHANNEL_SPANS: Final = Rows(
    CONNECTIONS, "spans", topic="u4", stream="i8", received="?", mark="i8", first="i8", last="i8"
)
CHANNEL_LATENCIES: Final = Rows(
    CONNECTIONS, "latencies", topic="u4", stream="i8", mark="i8", ns="i8", weight="i8"
)
OUTSTANDING: Final = Rows(CONNECTIONS, "outstanding", topic="u4", sequence="i8")


class Carrier(NamedTuple):
    """A channel that carried a stream."""

    from_listener: bool
    connection: int
    topic: int
    name: str | None
    first: int
    last: int


# Key: stream.
STREAMS: Final = "streams"
CARRIERS: Final = Notes[Carrier](STREAMS, "carriers")
SUBSCRIBER_SPANS: Final = Rows(
    STREAMS, "spans", subscriber="i8", has_holes="?", received="?", first="i8", last="i8"
)
STREAM_LATENCIES: Final = Rows(STREAMS, "latencies", ns="i8", weight="i8")


class ClassicPacket(NamedTuple):
    time_ns: int
    offset: int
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


# Key: a message's text, which is all that ties a classic delivery to its publication.
CLASSIC_TEXTS: Final = "classic texts"
CLASSIC_MESSAGES: Final = Notes[ClassicMessage](CLASSIC_TEXTS, "messages")


class TopicTally(NamedTuple):
    name: str
    published: int = 0
    published_classic: int = 0
    only_forwarded: int = 0  # seen leaving the broker, in a stream that was not seen entering it
    offered: int = 0  # sent to subscribers or given up
    delivered: int = 0
    in_doubt: int = 0  # not shown as delivered, but by a capture with holes


# Key: topic name.
TOPICS: Final = "topics"
TOPIC_TALLIES: Final = Notes[TopicTally](TOPICS, "tallies")
TOPIC_LATENCIES: Final = Rows(TOPICS, "latencies", ns="i8", weight="i8")

# No step takes these: they are the answers.
RESULTS: Final = "results"
SPLIT_RESULTS: Final = Notes[SplitTotals](RESULTS, "splits")
LINK_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "links")
TOPIC_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "topics")


def number_blocks(numbers: Column) -> tuple[Column, Column]:
    """Each row with its block, and the rows at a block's start once more with the block before."""
    return _with_overlap(numbers, (numbers % BLOCK < OVERLAP) & (numbers >= BLOCK), -1)


def sequence_blocks(sequences: Column) -> tuple[Column, Column]:
    """Each row with its block, and the rows at a block's end once more with the block after."""
    return _with_overlap(sequences, sequences % BLOCK >= BLOCK - OVERLAP, 1)


def _with_overlap(values: Column, shared: Column, step: int) -> tuple[Column, Column]:
    rows = np.concatenate([np.arange(len(values)), np.flatnonzero(shared)])
    blocks = values[rows] // BLOCK
    blocks[len(values) :] += step
    return rows, blocks
