"""What the steps that follow messages take in, and how their groups are keyed."""

from enum import IntEnum
from typing import Final, NamedTuple

from pubsub_udp.analysis.parcels import Notes, Rows, Sums
from pubsub_udp.analysis.steps.link_tables import Hop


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
    connection="i8",
    role="i1",
    hop="i8",
    sender_name="i8",
    sender_address="i8",
    receiver_name="i8",
    receiver_address="i8",
    subscriber="i8",
    flight_ns="i8",  # half of the lowest round trip, or UNKNOWN if the connection's delays are
    downstream_share="f8",  # of a delay, after the last capture point
    clock_doubt_ns="i8",  # how far the capture points' clocks may differ, where delays rest on them
    is_stamped="?",
    is_seen_at_sender="?",  # by a capture with a sound clock
    is_seen_at_receiver="?",
    has_holes="?",
    has_repair="?",
    hides_packets="?",
    starts_late="?",
    is_sealed="?",
)
# Messages that were published together. `age_ns` is theirs when handed on, without the delay on this hop;
# `resend_ns` is the part of it that passed after their first transmission. `delay_ns`, `doubt_ns` and
# `crossing_ns` are as in `Transit`.
# `follows` says that the index before `first` was meant for this route too.
PASSAGES: Final = Rows(
    MESSAGES,
    "passages",
    channel="i8",
    first="i8",
    last="i8",
    age_ns="i8",
    resend_ns="i8",
    delay_ns="i8",
    doubt_ns="i8",
    crossing_ns="i8",
    time_ns="i8",
    state="i1",
    follows="?",
    hides_delays="?",  # its later messages may be younger
    resent="?",
    saw_departure="?",
)
# With send stamps: the bounds of how far the receiver's clock is ahead of the sender's.
CLOCK_OFFSETS: Final = Rows(MESSAGES, "offsets", channel="i8", time_ns="i8", low_ns="i8", high_ns="i8")
# Without them: the estimated delay before or after the capture points, for what passed between two times.
UNSEEN_DELAYS: Final = Rows(
    MESSAGES, "unseen", channel="i8", is_downstream="?", first_ns="i8", last_ns="i8", ns="i8", longest_ns="i8"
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
    is_provisional: bool  # the capture does not show which stream the channel's binding stands for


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
    QUEUE = 6  # the part of NETWORK that is above the links' floors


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
    provisional: int = 0  # streams that are known only by a binding, and may be the same as another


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
