"""Defines the tables and the groupings of the stages that follow datagrams.

A *link* is one direction of a connection. A *flow* is the traffic between one pair of addresses in one file.
Times and order compare only within a flow. A *channel id* is twice the topic number, plus 1 if the listener
sends on that channel. A *chunk*, as in SCTP, is what one packet carries of a record: all of it, or a
fragment."""

from enum import IntEnum
from typing import Final, NamedTuple

import pyarrow as pa

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, RowTable, Runs

# These low bits of a flow's id stand for its addresses, and the others for its file.
ADDRESS_BITS: Final = 24

_PLACE: Final = {"flow": Runs("i8"), "frame": "i8", "time_ns": "i8"}
PLACE_COLUMNS: Final = tuple(_PLACE)

# Each group is a block of datagram numbers. Numbers count from the block's start.
NUMBERING: Final = Grouping("numbering", ("connection", "from_listener", "block"))
# The first fragment of a batch accounts for all of its overhead, which may exceed a datagram.
_BYTES: Final = dict.fromkeys(BYTE_USES, Runs("i2")) | dict.fromkeys(("payload", "headers"), Runs("i4"))
OBSERVATIONS: Final = PackedTable(
    NUMBERING, "observations", number="i8", marks=Runs("i1"), stamp="i8", **_PLACE, **_BYTES
)
NO_STAMP: Final = -1
RESENT: Final = 1
HIDES_PACKETS: Final = 2
WANTS_ACK: Final = 4
HIDES_DATAGRAMS: Final = 8
STARTS_DATAGRAM: Final = 16
IS_COMPACT: Final = 32
# Each names the datagram that a copy repeats, or has the bits of those that a symbol covers.
REPAIRS: Final = ArrayTable(NUMBERING, "repairs", number="i4", distance="i4", covered="i8")
# `prompt_ns` is when the ACK would have passed, had it not been held. `arrived_ns` is when its largest number
# arrived, by the receiver's stamps, or NEVER.
ACKS: Final = PackedTable(
    NUMBERING,
    "acks",
    number="i8",
    flow=Runs("i8"),
    frame=Runs("i8"),  # 0 unless a message's story needs it
    prompt_ns="i8",
    arrived_ns="i8",
    holes=Runs("i8"),
    duplicated=Runs("i8"),
)
ACK_RANGES: Final = PackedTable(NUMBERING, "ranges", floor=Runs("i4"), start=Runs("i4"), end="i8")
_CHUNK: Final = {
    "age_us": "i8",
    "stream": Runs("i8"),  # 0 unless the chunk shows which messages its record holds; it may be provisional
    "first": "i8",
    "count": Runs("i8"),
    "skipped": Runs("i8"),  # indices between the batch's `previous` and `first`
    "start": Runs("i4"),
    "end": Runs("i4"),
    "size": Runs("i4"),
    "kind": Runs("i1"),
    "resent": Runs("?"),
    "redundant": Runs("?"),  # a copy, or what a symbol recovered
}
CHUNK_COLUMNS: Final = tuple(_CHUNK)
SENT_CHUNKS: Final = PackedTable(NUMBERING, "chunks", number="i8", topic=Runs("i8"), sequence="i8", **_CHUNK)

# An abridged batch that does not name its stream has a *provisional* stream id.
BINDINGS: Final = Grouping("bindings", ("connection", "channel_id"))
BOUND_STREAMS: Final = ArrayTable(BINDINGS, "streams", provisional="i8", stream="i8")
BOUND_RECORDS: Final = ArrayTable(
    BINDINGS, "records", provisional="i8", block="i8"
)  # each block of sequences that uses the id
_CARRIED: Final = {
    "channel_id": "i8",
    "stream": "i8",
    "block": "i8",
    "first": "i8",
    "last": "i8",
    "first_ns": "i8",
    "last_ns": "i8",
    "is_provisional": "?",
}
BOUND_MESSAGES: Final = ArrayTable(BINDINGS, "messages", **_CARRIED)
BOUND_TRANSMISSIONS: Final = ArrayTable(BINDINGS, "transmissions", **results.TRANSMISSION_COLUMNS)

# Each group is a block of sequences. Sequences count from the block's start.
RECORDS: Final = Grouping("records", ("connection", "channel_id", "block"))
# `transit.py` measures these for the datagram that carried the chunk.
_TRANSIT: Final = {"left_ns": "i8", "delay_ns": "i8", "uncertainty_ns": Runs("i8"), "crossing_ns": Runs("i8")}
CHUNKS: Final = PackedTable(
    RECORDS, "chunks", number="i8", time_ns="i8", sequence="i8", fate=Runs("i1"), **_TRANSIT, **_CHUNK
)
RESENT_DATAGRAMS: Final = ArrayTable(RECORDS, "resent", number="i8", chunks="i4", **_PLACE)
DELAYS: Final = ArrayTable(RECORDS, "delays", sequence="i4", place="i4", delay_us="i8")
# The two ids are the same if the capture never shows the binding.
RESOLVED_STREAMS: Final = ArrayTable(RECORDS, "streams", provisional="i8", stream="i8")
NOT_ARRIVED: Final = 0
NOT_REPORTED: Final = 1  # The ACKs in the capture went beyond it without reporting on it.
ARRIVED: Final = 2


class AckTotals(NamedTuple):
    largest: int
    holes: int
    duplicated: int


class BlockSummary(NamedTuple):
    """Sums up one block of one link. Its *head* runs from the lowest number seen up to `first_ack`."""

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
    repaired_in_head: int  # This includes those below the head.
    is_compact: bool
    shows_repair: bool
    lacks_recovered: bool  # symbols recovered a datagram whose records the capture does not show
    sizes: tuple[int, ...]  # as in BYTE_USES


class Flow(NamedTuple):
    first_ns: int
    last_ns: int
    client: str
    listener: str
    file: str
    flow: int


class ClientHello(NamedTuple):
    name: str | None
    instance: int


class Unnumbered(NamedTuple):
    time_ns: int
    kind: int
    number: int
    from_listener: bool
    verdict: int | None
    ip_size: int


class EventPacket(NamedTuple):
    time_ns: int
    file: str
    frame: int
    src: str
    dst: str
    kind: int
    number: int
    topic: int
    sequence: int | None
    verdict: int | None
    reason: int | None
    missed: int | None


class ChannelName(NamedTuple):
    from_listener: bool
    topic: int
    name: str
    subscription: int


class Jitter(NamedTuple):
    """Sums up the changes from each half round trip to the next."""

    flow: int
    from_listener: bool
    total_ns: int
    changes: int


class ClockFaultEvidence(NamedTuple):
    """Suggests that the capture's clock stepped between two frames, or stood still if `step_ns` is 0."""

    flow: int
    from_listener: bool
    first_frame: int
    last_frame: int
    step_ns: int
    is_certain: bool  # Otherwise the opposite link has to show it too.


CONNECTIONS: Final = Grouping("connections", ("connection",))
BLOCK_SUMMARIES: Final = RowTable(CONNECTIONS, "blocks", BlockSummary)
FLOWS: Final = RowTable(CONNECTIONS, "flows", Flow)
GREETINGS: Final = RowTable(CONNECTIONS, "greetings", ClientHello)
LISTENER_NAMES: Final = RowTable(CONNECTIONS, "listeners", str)
# of the listener that accepted the connection
INCARNATIONS: Final = RowTable(CONNECTIONS, "incarnations", int)
PEERING: Final = RowTable(CONNECTIONS, "peering", bool)  # it has a packet that only brokers exchange
SEALING: Final = RowTable(CONNECTIONS, "sealing", bool)
# These channels reported a loss of unknown size.
CUT_OFF_CHANNEL_IDS: Final = RowTable(CONNECTIONS, "cut_off", int)
UNNUMBERED_PACKETS: Final = RowTable(CONNECTIONS, "unnumbered", Unnumbered)
CHANNEL_NAMES: Final = RowTable(CONNECTIONS, "names", ChannelName)
EVENT_PACKETS: Final = RowTable(CONNECTIONS, "event_packets", EventPacket)
JITTERS: Final = RowTable(CONNECTIONS, "jitters", Jitter)
HALF_RTTS: Final = ArrayTable(CONNECTIONS, "halves", flow="i8", from_listener="?", ns="i8", weight="i8")
CLOCK_SIGNS: Final = RowTable(CONNECTIONS, "clock_signs", ClockFaultEvidence)
# With send stamps, this holds the lowest delay of each series of datagrams, from one end's clock to the
# other's.
LOWEST_DELAYS: Final = ArrayTable(CONNECTIONS, "lowest_delays", from_listener="?", time_ns="i8", ns="i8")
# Without send stamps, this holds the half-RTTs of the datagrams that passed between two times.
HALF_RTT_SERIES: Final = ArrayTable(
    CONNECTIONS, "series", from_listener="?", first_ns="i8", last_ns="i8", mean_ns="i8", longest_ns="i8"
)
# A *crossing* is a datagram's time in the `other` file, less its time in `one`. The extremes are the lowest
# and the highest of each series of datagrams.
EXTREME_CROSSINGS: Final = ArrayTable(
    CONNECTIONS, "extreme_crossings", one="i8", other="i8", from_listener="?", time_ns="i8", ns="i8"
)
CROSSINGS: Final = ArrayTable(
    CONNECTIONS, "crossings", one="i8", other="i8", from_listener="?", ns="i8", weight="i8"
)
# A run is consecutive datagrams that did not arrive. An `unanswered` run comes after its block's last ACK.
_RUN: Final = {"first": "i8", "last": "i8", "length": "i8", "from_ns": "i8", "until_ns": "i8"}
LOST_RUNS: Final = ArrayTable(CONNECTIONS, "runs", from_listener="?", unanswered="?", **_RUN, **_PLACE)
CARRIED: Final = ArrayTable(CONNECTIONS, "carried", **_CARRIED)


class Event(IntEnum):
    LOST_BEFORE = 0
    LOST_AFTER = 1
    RETRANSMITTED = 2
    RETRANSMITTED_NEEDLESSLY = 3
    REORDERED = 4
    OUTAGE = 5


class Example(NamedTuple):
    event: Event
    number: int
    flow: int
    frame: int
    time_ns: int


LINKS: Final = Grouping("links", ("connection", "from_listener"))
PARTIAL_LINKS: Final = RowTable[results.Figures](
    LINKS, "partial_rows", dict, results.LINKS.schema.append(pa.field("shows_records", pa.bool_()))
)
LINK_FILES: Final = RowTable(LINKS, "files", Flow)
RECEIVED_BYTES: Final = RowTable(LINKS, "bytes", int)
EXAMPLES: Final = RowTable(LINKS, "examples", Example)
MAX_EXAMPLES: Final = 3  # for each kind of event
NEEDLESS_CHUNKS: Final = ArrayTable(LINKS, "needless", number="i8", chunks="i4", **_PLACE)


class Comparison(NamedTuple):
    """Holds one connection's fastest datagrams from `one` file to the `other`, by those files' clocks."""

    one: str
    other: str
    time_ns: tuple[int, ...]
    delay_ns: tuple[int, ...]


# The keys are the fingerprints of two files, in order.
CLOCKS: Final = Grouping("clocks", ("one", "other"))
COMPARISONS: Final = RowTable(CLOCKS, "comparisons", Comparison)

NAMELESS: Final = 0


class Broker(NamedTuple):
    """Holds the fingerprints of a broker's name and address, as one connection shows them."""

    name: int
    address: int


class Hop(NamedTuple):
    """A hop leads from one broker to another, over any number of connections."""

    src_broker: str | None
    dst_broker: str | None
    src: str
    dst: str

    @property
    def id(self) -> int:
        return fingerprint(repr((self.src_broker or self.src, self.dst_broker or self.dst)))


class BrokersInFile(NamedTuple):
    """Holds the brokers at the ends of one connection, as a file shows them."""

    file: str
    brokers: tuple[Broker, ...]


class Forward(NamedTuple):
    """Describes one direction of a connection between brokers that was captured at one point only."""

    hop: int
    senders: tuple[BrokersInFile, ...]  # each has only the sender
    streams: tuple[int, ...]


# There is one network, so the key is always 0. The tables have a few rows for each broker, file and hop.
BROKERS: Final = Grouping("brokers", ("network",))
OBSERVED_BROKERS: Final = RowTable(BROKERS, "observed", BrokersInFile)
FORWARDS: Final = RowTable(BROKERS, "forwards", Forward)
