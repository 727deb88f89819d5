"""What the steps that follow datagrams take in, and how their groups are keyed.

A *view* is one file's sight of one pair of addresses. Times and order compare only within a view.
A *lane* names a channel within its connection: twice the topic number, plus 1 if the listener sends on it.
"""

from enum import IntEnum
from typing import Any, Final, NamedTuple

from pubsub_udp.analysis.clock_offset import Delays
from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.grouping import fingerprint
from pubsub_udp.analysis.parcels import Notes, Rows

ADDRESS_BITS: Final = 24  # a view's lower bits; the others tell its file

_PLACE: Final = {"view": "i8", "frame": "i8", "time_ns": "i8"}
PLACE_COLUMNS: Final = tuple(_PLACE)

# Key: connection, from_listener, block of datagram numbers. Numbers count from the block's start.
NUMBERING: Final = "numbering"
# The first fragment of a batch accounts for all of its overhead, which may exceed a datagram.
_BYTES: Final = dict.fromkeys(BYTE_USES, "i2") | {"payload": "i4", "headers": "i4"}
SIGHTINGS: Final = Rows(NUMBERING, "sightings", number="i4", marks="u1", stamp="i4", **_PLACE, **_BYTES)
NO_STAMP: Final = -1
RESENT: Final = 1
HIDES_PACKETS: Final = 2
WANTS_ACK: Final = 4
HIDES_DATAGRAMS: Final = 8
STARTS_DATAGRAM: Final = 16
IS_COMPACT: Final = 32
# Each names the datagram that a copy repeats, or has the bits of those that a symbol covers.
REPAIRS: Final = Rows(NUMBERING, "repairs", number="i4", distance="i4", covered="u4")
# `prompt_ns` is when the ACK would have passed, had it not been held. `arrived_ns` is when its largest number
# arrived, by the receiver's stamps, or NEVER.
ACKS: Final = Rows(
    NUMBERING, "acks", number="i4", view="i8", prompt_ns="i8", arrived_ns="i8", holes="i8", duplicated="u4"
)
ACK_RANGES: Final = Rows(NUMBERING, "ranges", floor="i4", start="i4", end="i4")
_PIECE: Final = {
    "age_us": "i8",
    "stream": "i8",  # 0 unless the piece shows which messages its record holds; it may be provisional
    "first": "i8",
    "count": "u4",
    "skipped": "u4",  # indices between the batch's `previous` and `first`
    "start": "i4",
    "end": "i4",
    "size": "i4",
    "kind": "i1",
    "resent": "?",
    "redundant": "?",  # a copy, or what a symbol recovered
}
PIECE_COLUMNS: Final = tuple(_PIECE)
SENT_PIECES: Final = Rows(NUMBERING, "pieces", number="i4", topic="u4", sequence="i8", **_PIECE)

# Key: connection, lane. An abridged batch that does not name its stream has a *provisional* stream id.
BINDINGS: Final = "bindings"
BOUND_STREAMS: Final = Rows(BINDINGS, "streams", provisional="i8", stream="i8")
BOUND_RECORDS: Final = Rows(BINDINGS, "records", provisional="i8", block="i8")  # of sequences
_CARRIED: Final = {
    "lane": "i8",
    "stream": "i8",
    "block": "i8",
    "first": "i8",
    "last": "i8",
    "first_ns": "i8",
    "last_ns": "i8",
    "is_provisional": "?",
}
BOUND_MESSAGES: Final = Rows(BINDINGS, "messages", **_CARRIED)

# Key: connection, lane, block of sequences. Sequences count from the block's start.
RECORDS: Final = "records"
_TRANSIT: Final = dict.fromkeys(("left_ns", "delay_ns", "doubt_ns", "crossing_ns"), "i8")  # as in `Transit`
PIECES: Final = Rows(
    RECORDS, "pieces", number="i8", time_ns="i8", sequence="i4", fate="i1", **_TRANSIT, **_PIECE
)
RESENT_DATAGRAMS: Final = Rows(RECORDS, "resent", number="i8", pieces="i4", **_PLACE)
DELAYS: Final = Rows(RECORDS, "delays", sequence="i4", place="u2", delay_us="u4")
# The two ids are the same if the capture never shows the binding.
RESOLVED_STREAMS: Final = Rows(RECORDS, "streams", provisional="i8", stream="i8")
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
    repaired: int
    repaired_in_head: int  # and below it
    is_compact: bool
    shows_repair: bool
    lacks_recovered: bool  # symbols recovered a datagram whose records the capture does not show
    sizes: tuple[int, ...]  # as in BYTE_USES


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
    ip_size: int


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


class ClockSign(NamedTuple):
    """A sign that the capture's clock has stepped between two frames, or stood still if `step_ns` is 0."""

    view: int
    from_listener: bool
    first_frame: int
    last_frame: int
    step_ns: int
    is_certain: bool  # else the opposite link has to show it too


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
CLOCK_SIGNS: Final = Notes[ClockSign](CONNECTIONS, "clock signs")
# With send stamps: the lowest delays of each stretch of datagrams, from one end's clock to the other's.
LOWEST_DELAYS: Final = Rows(CONNECTIONS, "lowest delays", from_listener="?", time_ns="i8", ns="i8")
# Without them: the half trips of the datagrams that passed between two times.
HALF_TRIP_SERIES: Final = Rows(
    CONNECTIONS, "series", from_listener="?", first_ns="i8", last_ns="i8", mean_ns="i8", longest_ns="i8"
)
# A datagram's time in the `other` file, less its time in `one`. The extremes are those of each stretch.
EXTREME_CROSSINGS: Final = Rows(
    CONNECTIONS, "extreme crossings", one="i8", other="i8", from_listener="?", time_ns="i8", ns="i8"
)
CROSSINGS: Final = Rows(
    CONNECTIONS, "crossings", one="i8", other="i8", from_listener="?", ns="i8", weight="i8"
)
# Datagrams in a row that did not arrive. `unanswered` ones are those after their block's last ACK.
_RUN: Final = {"first": "i8", "last": "i8", "length": "i8", "from_ns": "i8", "until_ns": "i8"}
LOST_RUNS: Final = Rows(CONNECTIONS, "runs", from_listener="?", unanswered="?", **_RUN, **_PLACE)
CARRIED: Final = Rows(CONNECTIONS, "carried", **_CARRIED)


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
    """The fastest datagrams of one connection from `one` file to the `other`, by those files' clocks."""

    one: str
    other: str
    delays: Delays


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
