"""Defines the stages' final tables: the report's sections, and the sources of the other DataFrames.

A section has the same columns in the JSON document, in Parquet and as a DataFrame."""

from collections.abc import Callable
from enum import IntEnum, StrEnum
from math import inf
from operator import itemgetter
from typing import Any, Final, NamedTuple

import pyarrow as pa

from pubsub_udp.analysis.arrow_rows import arrow_type
from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.file_clocks import RelatedClocks
from pubsub_udp.analysis.tables import ArrayTable, Grouping, RowTable
from pubsub_udp.capture.totals import SplitSummary

RESULTS: Final = Grouping("results", ())  # no stage reads it
LATENCY_PARTS: Final = ("publisher", "network", "retransmission", "broker")
HOP_PARTS: Final = ("broker", "network", "retransmission")

Figures = dict[str, Any]


class Cause(StrEnum):
    LOSS = "loss"
    QUEUE = "queue"
    OUTAGE = "outage"
    DISTANCE = "distance"
    SLOW_SUBSCRIBER = "slow subscriber"
    BROKER_STALL = "broker stall"


class Evidence(NamedTuple):
    what: str
    file: str
    frame: int


class Verdict(NamedTuple):
    cause: str
    client: str | None
    direction: str | None
    start_ns: int
    end_ns: int
    messages: int
    text: str
    undelivered: int
    advice: str
    capture_next: str | None  # what this capture cannot decide, and where one could
    evidence: tuple[Evidence, ...]
    broker: str
    between_brokers: bool  # The cause lies on a link between two brokers.
    link: str  # the row of `timelines` that shows it
    connections: tuple[str, ...]
    rank: int = 0  # 1 for the worst


class ConnectionEvent(NamedTuple):
    time_ns: int
    client: str | None
    kind: str
    connection: str
    src: str
    dst: str
    reason: str | None
    missed: int | None
    file: str
    frame: int


class Section(RowTable[Figures]):
    def __init__(self, name: str, fields: list[Any], order: Callable[[Figures], Any]) -> None:
        self.schema = pa.schema(fields)
        self.order = order
        super().__init__(RESULTS, name, dict, self.schema)


def _all(kind: pa.DataType, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


def _link_order(link: Figures) -> tuple[Any, ...]:
    """Return a sort key that keeps a connection's two directions together."""
    return link["client"] or "", sorted([link["src"], link["dst"]]), link["connection"] or "", link["src"]


def _publisher_order(row: Figures) -> tuple[str, str]:
    return row["topic"], row["publisher"] or ""


def _hop_order(hop: Figures) -> tuple[Any, ...]:
    """Return a sort key that puts a topic's hops in the order of the path, along which messages get older."""
    age_ms = hop["age_ms"]["p50"] if hop["age_ms"] else inf
    return hop["topic"], age_ms, hop["src_broker"] or hop["src"], hop["dst_broker"] or hop["dst"]


_INTEGER: Final = pa.int64()  # Times are integers too, since Spark refuses Parquet timestamps in nanoseconds.
_REAL: Final = pa.float64()
_TEXT: Final = pa.string()
_PERCENTILES: Final = pa.struct(_all(_REAL, "p50", "p90", "p99", "max"))
_PART: Final = pa.struct([("mean", _REAL), *_PERCENTILES])
_OUTAGES: Final = pa.struct(
    [("count", _INTEGER), *_all(_REAL, "total_ms", "longest_ms"), ("longest_at_ns", _INTEGER)]
)
_BUCKET: Final = pa.struct([*_all(_REAL, "from_ms", "to_ms"), ("count", _INTEGER)])
_MESSAGES: Final = [
    *_all(_INTEGER, "published", "delivered", "undelivered"),
    ("latency_ms", _PERCENTILES),
    ("latency_parts_ms", pa.struct(_all(_PART, *LATENCY_PARTS))),
    ("queue_ms", _PART),
]

_FILE: Final = [
    *_all(_TEXT, "path", "format"),
    *_all(_INTEGER, "frames", "udp_datagrams", "udp_payload_bytes", "cut_datagrams", "first_ns", "last_ns"),
    *_all(_INTEGER, "earliest_ns", "latest_ns"),
    ("busiest_ports", pa.list_(pa.struct(_all(_INTEGER, "port", "udp_datagrams")))),
    ("skipped", pa.list_(pa.struct([("what", _TEXT), ("frames", _INTEGER)]))),
    ("problem", _TEXT),
]
_LINK: Final = [
    *_all(_TEXT, "src", "dst", "connection", "client", "dialect", "src_broker", "dst_broker"),
    *_all(pa.bool_(), "between_brokers", "sealed"),
    *_all(_INTEGER, "sent", "lost", "lost_before", "lost_after", "undecided", "missed_by_capture"),
    *_all(_INTEGER, "retransmitted", "duplicated", "reordered", "retransmitted_needlessly"),
    ("loss_bursts", pa.struct(_all(_INTEGER, "count", "longest"))),
    ("outages", _OUTAGES),
    *_all(_PERCENTILES, "rtt_ms", "one_way_ms"),
    *_all(_REAL, "jitter_ms", "goodput_bps"),
    *_all(_INTEGER, "first_ns", "last_ns"),
    ("examples", pa.list_(pa.struct(_all(_TEXT, "event", "file") + _all(_INTEGER, "frame", "time_ns")))),
    ("repaired", _INTEGER),
    ("bytes", pa.struct(_all(_INTEGER, *BYTE_USES))),
    ("stamped", pa.bool_()),
]
_TOPIC: Final = [("name", _TEXT), *_MESSAGES, ("latency_histogram", pa.list_(_BUCKET))]
_PUBLISHER: Final = [*_all(_TEXT, "topic", "publisher"), *_MESSAGES]
_HOP: Final = [
    *_all(_TEXT, "topic", "src_broker", "dst_broker", "src", "dst"),
    *_all(_INTEGER, "messages", "resent", "unacknowledged"),
    ("delay_ms", _PART),
    ("delay_parts_ms", pa.struct(_all(_PART, *HOP_PARTS))),
    ("age_ms", _PART),
    ("leaves_capture", pa.bool_()),
]
_INTERVAL: Final = [
    *_all(_INTEGER, "start_ns", "end_ns", "sent", "lost", "retransmitted"),
    ("goodput_bps", _REAL),
    ("delivered", _INTEGER),
    ("latency_ms", _PERCENTILES),
]
_CLOCK: Final = [
    *_all(_TEXT, "file", "reference"),
    *_all(_REAL, "offset_ms", "uncertainty_ms", "drift_ppm"),
    ("time_ns", _INTEGER),
]

_SUBSCRIBER: Final = [
    ("client", _TEXT),
    *_all(_INTEGER, "delivered", "undelivered", "under_way", "connections"),
    ("latency_ms", _PERCENTILES),
    ("lowest_rtt_ms", _REAL),
]
_SERIES: Final = pa.struct(
    _all(pa.list_(_REAL), "delay_ms") + _all(pa.list_(_INTEGER), "sent", "lost", "in_flight_bytes")
)
_TIMELINE: Final = [
    ("link", _TEXT),
    ("between_brokers", pa.bool_()),
    *_all(pa.list_(_INTEGER), "start_ns", "end_ns"),
    *_all(_SERIES, "to_broker", "to_client"),
]
_TIME_SEQUENCE: Final = [
    *_all(_TEXT, "connection", "direction", "event"),
    *_all(_INTEGER, "number", "time_ns"),
]

VERDICTS: Final = Section("verdicts", list(arrow_type(Verdict)), itemgetter("rank"))
SUBSCRIBERS: Final = Section("subscribers", _SUBSCRIBER, lambda row: (row["client"], row["delivered"]))
EVENTS: Final = Section(
    "events", list(arrow_type(ConnectionEvent)), itemgetter("time_ns", "file", "frame", "kind", "connection")
)
TIMELINES: Final = Section("timelines", _TIMELINE, itemgetter("link", "start_ns"))
LINKS: Final = Section("links", _LINK, _link_order)
TOPICS: Final = Section("topics", _TOPIC, itemgetter("name"))
PUBLISHERS: Final = Section("publishers", _PUBLISHER, _publisher_order)
HOPS: Final = Section("hops", _HOP, _hop_order)
INTERVALS: Final = Section("intervals", _INTERVAL, itemgetter("start_ns"))
SECTIONS: Final = (VERDICTS, SUBSCRIBERS, EVENTS, LINKS, TOPICS, PUBLISHERS, HOPS, INTERVALS, TIMELINES)
SCHEMAS: Final = {
    "files": pa.schema(_FILE),
    **{section.name: section.schema for section in SECTIONS},
    "clocks": pa.schema(_CLOCK),
    "time_sequence": pa.schema(_TIME_SEQUENCE),
}

# The table of messages is made from these. A row of DELIVERIES stands for messages that were published
# together. Its durations are nanoseconds, negative where they are unknown.
STREAMS: Final = Section(
    "streams", [("stream", _INTEGER), *_all(_TEXT, "topic", "publisher")], itemgetter("stream")
)
DURATIONS: Final = (
    *("latency_ns", "latency_low_ns", "latency_high_ns"),
    *("publisher_ns", "flight_ns", "queue_ns", "retransmission_ns", "broker_ns"),
    *("last_hop_queue_ns", "last_hop_retransmission_ns"),
)
DELIVERIES: Final = ArrayTable(
    RESULTS,
    "deliveries",
    **dict.fromkeys(("stream", "first", "last", "connection", "received_ns", *DURATIONS), "i8"),
)


class ClassicDelivery(NamedTuple):
    topic: str
    publisher: str | None
    subscriber: str
    received_ns: int
    latency_ns: int | None
    flight_ns: int | None
    retransmission_ns: int | None
    broker_ns: int | None


CLASSIC_DELIVERIES: Final = RowTable(RESULTS, "classic_deliveries", ClassicDelivery)


class Fate(IntEnum):
    """Says what the ACKs in the capture say of a datagram."""

    UNDECIDED = 0
    ARRIVED = 1
    LOST = 2


class LinkEnds(NamedTuple):
    """Describes a link's two ends.

    With send stamps, the receiver's clock is `offset_ns` ahead of the sender's at `offset_at_ns`."""

    connection: int
    from_listener: bool
    client: str | None
    src: str
    dst: str
    lowest: int  # the first datagram number within the capture
    offset_ns: int | None = None
    offset_at_ns: int | None = None
    drift: float | None = None


class FlowFile(NamedTuple):
    flow: int
    file: str


# The table of datagrams is made from these. `raw_delay_ns` includes the offset between the ends' clocks.
# `ack_ns` is when an ACK with that largest number was due to pass, or NEVER.
DATAGRAMS: Final = ArrayTable(
    RESULTS,
    "datagrams",
    **dict.fromkeys(("connection", "number", "flow", "frame", "time_ns", "raw_delay_ns", "ack_ns"), "i8"),
    **dict.fromkeys(("from_listener", "captured", "retransmission", "reordered", "repaired"), "?"),
    fate="i1",
)
LINK_ENDS: Final = RowTable(RESULTS, "link_ends", LinkEnds)
FLOW_FILES: Final = RowTable(RESULTS, "flow_files", FlowFile)


# A message's story is made from these. An ACK's flow and frame are 0 if there is none.
TRANSMISSION_COLUMNS: Final = {
    **dict.fromkeys(("stream", "connection", "number", "flow", "frame", "time_ns"), "i8"),
    **dict.fromkeys(("start", "end", "size", "age_us", "ack_flow", "ack_frame", "fate"), "i8"),
    **dict.fromkeys(("from_listener", "resent", "redundant", "by_symbol"), "?"),
}
TRANSMISSIONS: Final = ArrayTable(RESULTS, "transmissions", **TRANSMISSION_COLUMNS)


class MessageGap(NamedTuple):
    connection: int
    stream: int
    time_ns: int
    frame: int
    reason: str | None
    flow: int


MESSAGE_GAPS: Final = RowTable(RESULTS, "message_gaps", MessageGap)


class ClockFault(NamedTuple):
    """A file's clock has stepped between two frames, or stood still if `step_ns` is 0."""

    file: str
    first_frame: int
    last_frame: int
    step_ns: int


# The driver makes `files`, `window` and `clocks` from these.
SPLITS: Final = RowTable(RESULTS, "splits", SplitSummary)
TIMES: Final = RowTable(RESULTS, "times", int)
CLOCK_FAULTS: Final = RowTable(RESULTS, "clock_faults", ClockFault)
CLOCK_RELATIONS: Final = RowTable(RESULTS, "clock_relations", RelatedClocks)
