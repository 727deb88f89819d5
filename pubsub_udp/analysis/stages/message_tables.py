"""Defines the tables and the groupings of the stages that follow messages."""

from enum import IntEnum
from typing import Final, NamedTuple

from pubsub_udp.analysis.stages.link_tables import Hop
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, RowTable, Runs, SumTable


class Role(IntEnum):
    """Says what a channel does with messages."""

    PUBLISHING = 0
    FORWARDING = 1
    DELIVERING = 2


# Each group is a block of message indices. A `channel` is a hash of connection and channel id.
MESSAGES: Final = Grouping("messages", ("stream", "block"))
ROUTES: Final = ArrayTable(
    MESSAGES,
    "routes",
    channel="i8",
    connection="i8",
    role="i1",
    hop="i8",
    sender_name="i8",
    sender_address="i8",
    receiver_name="i8",
    receiver_address="i8",
    subscriber="i8",
    client="i8",
    settled_ns="i8",  # What was sent after this had too little time to be acknowledged in the capture.
    incarnation="i8",  # stands for one run of the listening broker, or is 0
    # This is half of the lowest round trip, or UNKNOWN if the connection's delays are unknown.
    flight_ns="i8",
    downstream_share="f8",  # the share of a delay that lies after the last capture point
    clock_uncertainty_ns="i8",  # how far the capture points' clocks may differ, where delays rest on them
    is_stamped="?",
    is_seen_at_sender="?",  # by a capture with a sound clock
    is_seen_at_receiver="?",
    has_holes="?",
    has_repair="?",
    hides_packets="?",
    starts_late="?",
    is_sealed="?",
)
# A *transfer* is messages that were published together, on one channel. `age_ns` is theirs when handed on,
# without the delay on this hop; `resend_ns` is the part of it that passed after their first transmission.
# `delay_ns`, `uncertainty_ns` and `crossing_ns` are as in `Transit`. `follows` says that the index before
# `first` was meant for this route too.
TRANSFERS: Final = PackedTable(
    MESSAGES,
    "transfers",
    channel=Runs("i8"),
    first="i8",
    last="i8",
    age_ns="i8",
    resend_ns=Runs("i8"),
    delay_ns="i8",
    uncertainty_ns=Runs("i8"),
    crossing_ns=Runs("i8"),
    time_ns="i8",
    state=Runs("i1"),
    follows=Runs("?"),
    hides_delays=Runs("?"),  # its later messages may be younger
    resent=Runs("?"),
    saw_departure=Runs("?"),
)
# With send stamps, this holds the bounds of how far the receiver's clock is ahead of the sender's.
CLOCK_OFFSETS: Final = ArrayTable(MESSAGES, "offsets", channel="i8", time_ns="i8", low_ns="i8", high_ns="i8")
# Without send stamps, this holds the estimated delay before or after the capture points, for what passed
# between two times.
UNSEEN_DELAYS: Final = ArrayTable(
    MESSAGES, "unseen", channel="i8", is_downstream="?", first_ns="i8", last_ns="i8", ns="i8", longest_ns="i8"
)
GAPS: Final = ArrayTable(MESSAGES, "gaps", channel="i8", first="i8", last="i8", missed="i8")
UNKNOWN: Final = -1  # This stands for an unknown delay or age.
OUTSTANDING: Final = 0
# It follows a missing record, so it was handed on only if the capture missed that one.
BEHIND_HOLE: Final = 1
HANDED_ON: Final = 2


class StreamChannel(NamedTuple):
    """Describes a channel that carried a stream."""

    role: Role
    hop: Hop | None
    was_cut_off: bool
    connection: int
    topic: int
    name: str | None
    first: int
    last: int
    is_provisional: bool  # the capture does not show which stream the channel's binding stands for
    client: int
    first_ns: int
    last_ns: int
    has_ended: bool


class Outcomes(NamedTuple):
    delivered: int = 0
    undelivered: int = 0
    in_doubt: int = 0  # of the undelivered: those that a capture with holes fails to show as delivered
    under_way: int = 0  # of the undelivered: those that were sent just before the end


class Part(IntEnum):
    """Names a part of a latency."""

    WHOLE = 0
    PUBLISHER = 1
    NETWORK = 2
    RETRANSMISSION = 3
    BROKER = 4
    AGE = 5  # the latency so far, when a hop's messages arrive
    QUEUE = 6  # the part of NETWORK that is above the links' lowest delays


class HopCounts(NamedTuple):
    hop: int
    messages: int
    resent: int
    unacknowledged: int
    in_doubt: int  # of the unacknowledged
    unsure_resends: int  # batches whose first transmission cannot be timed


STREAMS: Final = Grouping("streams", ("stream",))
STREAM_CHANNELS: Final = RowTable(STREAMS, "channels", StreamChannel)
PUBLISHER_NAMES: Final = RowTable(STREAMS, "publishers", str)
OUTCOMES: Final = RowTable(STREAMS, "outcomes", Outcomes)
STREAM_LATENCIES: Final = SumTable(STREAMS, "latencies", by=("part", "ns"), summed=("weight",))
STREAM_HOP_COUNTS: Final = RowTable(STREAMS, "hop_counts", HopCounts)
STREAM_HOP_DELAYS: Final = SumTable(STREAMS, "hop_delays", by=("hop", "part", "ns"), summed=("weight",))
# the highest index that reached any broker, and when
LAST_ARRIVALS: Final = ArrayTable(STREAMS, "last_arrivals", index="i8", time_ns="i8")
FILTERING_CLIENTS: Final = RowTable(STREAMS, "filtering", int)
LAST_SEEN_HOPS: Final = RowTable(STREAMS, "last_seen", int)


class TopicSummary(NamedTuple):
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
    under_way: int = 0
    provisional: int = 0  # streams that are known only by a binding, and may be the same as another


class StreamSpan(NamedTuple):
    first_ns: int
    last_ns: int
    messages: int


class Progress(NamedTuple):
    """Says how far a subscriber got in one stream."""

    client: int
    last_ns: int
    has_ended: bool  # Its channel has ended.
    is_filtered: bool
    behind: int  # the messages after the last that it was sent


# This key, and the next two, are fingerprints of names.
TOPICS: Final = Grouping("topics", ("topic",))
TOPIC_SUMMARIES: Final = RowTable(TOPICS, "summaries", TopicSummary)
STREAM_SPANS: Final = RowTable(TOPICS, "spans", StreamSpan)
PROGRESS: Final = RowTable(TOPICS, "progress", Progress)
TOPIC_LATENCIES: Final = SumTable(TOPICS, "latencies", by=("part", "ns"), summed=("weight",))

PUBLISHERS: Final = Grouping("publishers", ("topic", "publisher"))
PUBLISHER_SUMMARIES: Final = RowTable(PUBLISHERS, "summaries", TopicSummary)
PUBLISHER_LATENCIES: Final = SumTable(PUBLISHERS, "latencies", by=("part", "ns"), summed=("weight",))


class HopSummary(NamedTuple):
    topic: str
    hop: Hop
    counts: HopCounts
    leaves_capture: bool


HOPS: Final = Grouping("hops", ("topic", "hop"))
HOP_SUMMARIES: Final = RowTable(HOPS, "summaries", HopSummary)
HOP_DELAYS: Final = SumTable(HOPS, "delays", by=("part", "ns"), summed=("weight",))

# `judged` datagrams have a known fate; `hiding` ones were cut by a snap length.
INTERVALS: Final = Grouping("intervals", ("start_ns",))
TRAFFIC: Final = SumTable(INTERVALS, "traffic", (), ("sent", "judged", "lost", "retransmitted", "hiding"))
GOODPUT: Final = SumTable(INTERVALS, "goodput", (), ("size",))
INTERVAL_LATENCIES: Final = SumTable(INTERVALS, "latencies", by=("ns",), summed=("weight",))
