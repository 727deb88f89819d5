"""The report's sections. Each has the same columns in the JSON document, in Parquet and as a DataFrame."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf
from operator import itemgetter
from typing import Any, Final, NamedTuple

import pyarrow as pa

from pubsub_udp.analysis.decoding.schema import BYTE_USES
from pubsub_udp.analysis.parcels import Notes, Parcel, Rows, read_notes
from pubsub_udp.capture.totals import SplitTotals

RESULTS: Final = "results"  # the step to which answers are addressed; nothing runs it
LATENCY_PARTS: Final = ("publisher", "network", "retransmission", "broker")
HOP_PARTS: Final = ("broker", "network", "retransmission")

_Row = dict[str, Any]


@dataclass(frozen=True)
class Section(Notes[_Row]):
    schema: pa.Schema
    order: Callable[[_Row], Any]

    def rows(self, parcels: Iterable[Parcel]) -> list[_Row]:
        return sorted(read_notes(self, parcels), key=self.order)


def _all(kind: pa.DataType, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


def _link_order(link: _Row) -> tuple[Any, ...]:
    """Keeps a connection's two directions together."""
    return link["client"] or "", sorted([link["src"], link["dst"]]), link["connection"] or "", link["src"]


def _publisher_order(row: _Row) -> tuple[str, str]:
    return row["topic"], row["publisher"] or ""


def _hop_order(hop: _Row) -> tuple[Any, ...]:
    """Messages age on their way, so this is the order in which they took the hops."""
    age_ms = hop["age_ms"]["p50"] if hop["age_ms"] else inf
    return hop["topic"], age_ms, hop["src_broker"] or hop["src"], hop["dst_broker"] or hop["dst"]


_INTEGER: Final = pa.int64()  # times too: Spark refuses Parquet timestamps in nanoseconds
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

LINKS: Final = Section(RESULTS, "links", pa.schema(_LINK), _link_order)
TOPICS: Final = Section(RESULTS, "topics", pa.schema(_TOPIC), itemgetter("name"))
PUBLISHERS: Final = Section(RESULTS, "publishers", pa.schema(_PUBLISHER), _publisher_order)
HOPS: Final = Section(RESULTS, "hops", pa.schema(_HOP), _hop_order)
INTERVALS: Final = Section(RESULTS, "intervals", pa.schema(_INTERVAL), itemgetter("start_ns"))
CLOCKS: Final = Section(RESULTS, "clocks", pa.schema(_CLOCK), itemgetter("file"))
SECTIONS: Final = (LINKS, TOPICS, PUBLISHERS, HOPS, INTERVALS, CLOCKS)
SCHEMAS: Final = {"files": pa.schema(_FILE)} | {section.name: section.schema for section in SECTIONS}

# What the table of messages is made from. A row of DELIVERIES stands for messages that were published
# together. Its durations are nanoseconds, negative where they are unknown.
STREAMS: Final = Section(
    RESULTS,
    "streams",
    pa.schema([("stream", _INTEGER), *_all(_TEXT, "topic", "publisher")]),
    itemgetter("stream"),
)
DURATIONS: Final = (
    *("latency", "latency_low", "latency_high"),
    *("publisher", "flight", "queue", "retransmission", "broker"),
    *("last_hop_queue", "last_hop_retransmission"),
)
DELIVERIES: Final = Rows(
    RESULTS,
    "deliveries",
    **dict.fromkeys(("stream", "first", "last", "connection", "received_ns", *DURATIONS), "i8"),
)


class ClockFault(NamedTuple):
    """A file's clock has stepped between two frames, or stood still if `step_ns` is 0."""

    file: str
    first_frame: int
    last_frame: int
    step_ns: int


# What the driver makes `files` and `window` from.
SPLITS: Final = Notes[SplitTotals](RESULTS, "splits")
CLOCK_FAULTS: Final = Notes[ClockFault](RESULTS, "clock faults")
TIMES: Final = Notes[int](RESULTS, "times")
