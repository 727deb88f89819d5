"""What each step takes in, and how its groups are keyed.

A *view* is one file's sight of one pair of addresses. Times and order compare only within a view.
A *lane* names a channel within its connection: twice the topic number, plus 1 if the listener sends on it.
"""

from enum import IntEnum
from typing import Any, Final, NamedTuple

import numpy as np

from pubsub_udp.analysis.decoding.reader import SplitTotals
from pubsub_udp.analysis.grouping import fingerprint
from pubsub_udp.analysis.parcels import Notes, Rows, Sums
from pubsub_udp.capture.columns import Column

# Datagram numbers and record sequences are cut into blocks, so that a busy connection is many groups.
# A block also gets the near end of its neighbour, to see the reordering and waiting that cross the border.
BLOCK: Final = 1 << 16
OVERLAP: Final = 1 << 12
INDEX_BLOCK: Final = 1 << 15  # the same for a busy stream's messages
ADDRESS_BITS: Final = 24  # a view's lower bits; the others tell its file

_PLACE: Final = {"view": "i8", "frame": "i8", "time_ns": "i8"}
PLACE_COLUMNS: Final = tuple(_PLACE)

# Key: connection, from_listener, block of datagram numbers. Numbers count from the block's start.
NUMBERING: Final = "numbering"
SIGHTINGS: Final = Rows(NUMBERING, "sightings", number="i4", marks="u1", **_PLACE)
RESENT: Final = 1
HIDES_PACKETS: Final = 2
WANTS_ACK: Final = 4
HIDES_DATAGRAMS: Final = 8
ACKS: Final = Rows(NUMBERING, "acks", number="i4", view="i8", prompt_ns="i8", holes="i8", duplicated="u4")
ACK_RANGES: Final = Rows(NUMBERING, "ranges", floor="i4", start="i4", end="i4")
_PIECE: Final = {
    "age_us": "i8",
    "stream": "i8",  # 0 unless the piece shows which messages its record holds
    "first": "i8",
    "count": "u4",
    "skipped": "u4",  # indices between the batch's `previous` and `first`
    "start": "i4",
    "end": "i4",
    "size": "i4",
    "kind": "i1",
    "resent": "?",
}
PIECE_COLUMNS: Final = tuple(_PIECE)
SENT_PIECES: Final = Rows(NUMBERING, "pieces", number="i4", topic="u4", sequence="i8", **_PIECE)

# Key: connection, lane, block of sequences. Sequences count from the block's start.
RECORDS: Final = "records"
PIECES: Final = Rows(RECORDS, "pieces", number="i8", time_ns="i8", sequence="i4", fate="i1", **_PIECE)
RESENT_DATAGRAMS: Final = Rows(RECORDS, "resent", number="i8", pieces="i4", **_PLACE)
DELAYS: Final = Rows(RECORDS, "delays", sequence="i4", place="u2", delay_us="u4")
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
    hides_datagrams: bool
    first_ack: AckTotals | None
    last_ack: AckTotals | None
    head_unconfirmed: int
    head_unconfirmed_holes: int


class View(NamedTuple):
    first_ns: int
    last_ns: int
    client: str
    listener: str
    file: str
    view: int


class Greeting(NamedTuple):
    name: str | None
    instance: int


class Unnumbered(NamedTuple):
    time_ns: int
    kind: int
    number: int
    from_listener: bool
    verdict: int | None


class ChannelName(NamedTuple):
    from_listener: bool
    topic: int
    name: str
    subscription: int


class Jitter(NamedTuple):
    """The changes from each half round trip to the next."""

    view: int
    from_listener: bool
    total_ns: int
    changes: int


# Key: connection.
CONNECTIONS: Final = "connections"
BLOCK_TALLIES: Final = Notes[BlockTally](CONNECTIONS, "blocks")
VIEWS: Final = Notes[View](CONNECTIONS, "views")
GREETINGS: Final = Notes[Greeting](CONNECTIONS, "greetings")
LISTENER_NAMES: Final = Notes[str](CONNECTIONS, "listeners")
PEERING: Final = Notes[bool](CONNECTIONS, "peering")  # it has a packet that only brokers exchange
SEALING: Final = Notes[bool](CONNECTIONS, "sealing")
CUT_OFF_LANES: Final = Notes[int](CONNECTIONS, "cut off")  # told of a loss that nobody could count
UNNUMBERED_PACKETS: Final = Notes[Unnumbered](CONNECTIONS, "unnumbered")
CHANNEL_NAMES: Final = Notes[ChannelName](CONNECTIONS, "names")
JITTERS: Final = Notes[Jitter](CONNECTIONS, "jitters")
HALF_TRIPS: Final = Rows(CONNECTIONS, "halves", view="i8", from_listener="?", ns="i8", weight="i8")
# A datagram's time in the `other` file, less its time in `one`.
CROSSINGS: Final = Rows(
    CONNECTIONS, "crossings", one="i8", other="i8", from_listener="?", ns="i8", weight="i8"
)
# Datagrams in a row that did not arrive. `unanswered` ones are those after their block's last ACK.
_RUN: Final = {"first": "i8", "last": "i8", "length": "i8", "from_ns": "i8", "until_ns": "i8"}
LOST_RUNS: Final = Rows(CONNECTIONS, "runs", from_listener="?", unanswered="?", **_RUN, **_PLACE)
CARRIED: Final = Rows(CONNECTIONS, "carried", lane="i8", stream="i8", block="i8", first="i8", last="i8")


class Event(IntEnum):
    LOST_BEFORE = 0
    LOST_AFTER = 1
    RETRANSMITTED = 2
    RETRANSMITTED_NEEDLESSLY = 3
    REORDERED = 4
    OUTAGE = 5


class LinkDraft(NamedTuple):
    figures: dict[str, Any]
    files: dict[int, str]  # by view
    shows_records: bool


# Key: connection, from_listener.
LINKS: Final = "links"
LINK_DRAFTS: Final = Notes[LinkDraft](LINKS, "drafts")
RECEIVED_BYTES: Final = Notes[int](LINKS, "bytes")
EXAMPLES: Final = Notes[tuple[int, ...]](LINKS, "examples")  # event, number and place
MAX_EXAMPLES: Final = 3  # of each event
NEEDLESS_PIECES: Final = Rows(LINKS, "needless", number="i8", pieces="i4", **_PLACE)


class Comparison(NamedTuple):
    """How far the `other` file's clock is ahead, as one connection shows it."""

    uncertainty_ns: int
    one: str
    other: str
    offset_ns: int


# One group.
CLOCKS: Final = "clocks"
COMPARISONS: Final = Notes[Comparison](CLOCKS, "comparisons")

NAMELESS: Final = 0


class Broker(NamedTuple):
    """As one connection shows it, in fingerprints."""

    name: int
    address: int


class Hop(NamedTuple):
    """From one broker to another, over any number of connections."""

    src_broker: str | None
    dst_broker: str | None
    src: str
    dst: str

    @property
    def id(self) -> int:
        return fingerprint(repr((self.src_broker or self.src, self.dst_broker or self.dst)))


class Forward(NamedTuple):
    """One direction of a connection between brokers that was captured at one point only."""

    hop: int
    senders: list[tuple[str, Broker]]  # as each file shows it
    streams: list[int]


# One group.
BROKERS: Final = "brokers"
SIGHTED_BROKERS: Final = Notes[tuple[str, tuple[Broker, ...]]](BROKERS, "sighted")  # of a file's connection
FORWARDS: Final = Notes[Forward](BROKERS, "forwards")


class Role(IntEnum):
    """Of a channel."""

    PUBLISHING = 0
    FORWARDING = 1
    DELIVERING = 2


# Key: stream, 0, block of message indices. A `channel` is a hash of connection and lane.
MESSAGES: Final = "messages"
ROUTES: Final = Rows(
    MESSAGES,
    "routes",
    channel="i8",
    role="i1",
    hop="i8",
    sender_name="i8",
    sender_address="i8",
    receiver_name="i8",
    receiver_address="i8",
    subscriber="i8",
    flight_ns="i8",
    has_holes="?",
    hides_packets="?",
    starts_late="?",
    is_sealed="?",
)
# Messages that were published together. `age_ns` is theirs when handed on, without the flight on this hop;
# `resend_ns` is the part of it that passed after their first transmission.
# `follows` says that the index before `first` was meant for this route too.
PASSAGES: Final = Rows(
    MESSAGES,
    "passages",
    channel="i8",
    first="i8",
    last="i8",
    age_ns="i8",
    resend_ns="i8",
    time_ns="i8",
    state="i1",
    follows="?",
    resent="?",
    saw_departure="?",
)
GAPS: Final = Rows(MESSAGES, "gaps", channel="i8", first="i8", last="i8", missed="i8")
UNKNOWN: Final = -1  # as a flight or an age
OUTSTANDING: Final = 0
BEHIND_HOLE: Final = 1  # handed on only if it is the capture that lacks what seems outstanding
HANDED_ON: Final = 2


class Carrier(NamedTuple):
    """A channel that carried a stream."""

    role: Role
    hop: Hop | None
    was_cut_off: bool
    connection: int
    topic: int
    name: str | None
    first: int
    last: int


class Outcomes(NamedTuple):
    delivered: int = 0
    undelivered: int = 0
    in_doubt: int = 0  # of the undelivered: those that a capture with holes fails to show as delivered


class Part(IntEnum):
    """Of a latency."""

    WHOLE = 0
    PUBLISHER = 1
    NETWORK = 2
    RETRANSMISSION = 3
    BROKER = 4
    AGE = 5  # of a hop's messages when they arrive: the latency so far


class HopCounts(NamedTuple):
    messages: int
    resent: int
    unacknowledged: int
    in_doubt: int  # of the unacknowledged
    unsure_resends: int  # batches whose first transmission cannot be timed


# Key: stream.
STREAMS: Final = "streams"
CARRIERS: Final = Notes[Carrier](STREAMS, "carriers")
PUBLISHER_NAMES: Final = Notes[str](STREAMS, "publishers")
OUTCOMES: Final = Notes[Outcomes](STREAMS, "outcomes")
STREAM_LATENCIES: Final = Sums(STREAMS, "latencies", by=("part", "ns"), summed=("weight",))
STREAM_HOP_COUNTS: Final = Notes[tuple[int, HopCounts]](STREAMS, "hop counts")
STREAM_HOP_DELAYS: Final = Sums(STREAMS, "hop delays", by=("hop", "part", "ns"), summed=("weight",))
LAST_SEEN_HOPS: Final = Notes[int](STREAMS, "last seen")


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


class TopicTally(NamedTuple):
    name: str
    publisher: str | None
    published: int = 0
    published_classic: int = 0
    only_forwarded: int = 0  # seen leaving the broker, in a stream that was not seen entering it
    from_elsewhere: int = 0  # of those: the ones that came from another broker
    left_capture: int = 0  # streams that went on to brokers whose subscribers it cannot show
    delivered: int = 0
    undelivered: int = 0
    in_doubt: int = 0


# Key: topic name.
TOPICS: Final = "topics"
TOPIC_TALLIES: Final = Notes[TopicTally](TOPICS, "tallies")
TOPIC_LATENCIES: Final = Sums(TOPICS, "latencies", by=("part", "ns"), summed=("weight",))

# Key: topic name and publisher, in one number.
PUBLISHERS: Final = "publishers"
PUBLISHER_TALLIES: Final = Notes[TopicTally](PUBLISHERS, "tallies")
PUBLISHER_LATENCIES: Final = Sums(PUBLISHERS, "latencies", by=("part", "ns"), summed=("weight",))


class HopTally(NamedTuple):
    topic: str
    hop: Hop
    counts: HopCounts
    leaves_capture: bool


# Key: topic name and hop, in one number.
HOPS: Final = "hops"
HOP_TALLIES: Final = Notes[HopTally](HOPS, "tallies")
HOP_DELAYS: Final = Sums(HOPS, "delays", by=("part", "ns"), summed=("weight",))

# Key: the interval's start. `judged` datagrams have a known fate; `hiding` ones were cut by a snap length.
INTERVALS: Final = "intervals"
TRAFFIC: Final = Sums(INTERVALS, "traffic", (), ("sent", "judged", "lost", "retransmitted", "hiding"))
GOODPUT: Final = Sums(INTERVALS, "goodput", (), ("size",))
INTERVAL_LATENCIES: Final = Sums(INTERVALS, "latencies", by=("ns",), summed=("weight",))

# No step takes these: they are the answers.
RESULTS: Final = "results"
SPLIT_RESULTS: Final = Notes[SplitTotals](RESULTS, "splits")
SPAN_RESULTS: Final = Notes[tuple[str, int]](RESULTS, "times")
LINK_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "links")
TOPIC_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "topics")
PUBLISHER_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "publishers")
HOP_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "hops")
INTERVAL_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "intervals")
CLOCK_RESULTS: Final = Notes[dict[str, Any]](RESULTS, "clocks")


def number_blocks(numbers: Column) -> tuple[Column, Column]:
    """Each row with its block, and the rows at a block's start once more with the block before."""
    return _with_overlap(numbers, (numbers & BLOCK - 1 < OVERLAP) & (numbers >= BLOCK), -1)


def sequence_blocks(sequences: Column) -> tuple[Column, Column]:
    """Each row with its block, and the rows at a block's end once more with the block after."""
    return _with_overlap(sequences, sequences & BLOCK - 1 >= BLOCK - OVERLAP, 1)


def _with_overlap(values: Column, shared: Column, step: int) -> tuple[Column, Column]:
    rows = np.concatenate([np.arange(len(values)), np.flatnonzero(shared)])
    blocks = values[rows] // BLOCK
    blocks[len(values) :] += step
    return rows, blocks
