"""The rows of the report, and of the metrics' DataFrames."""

from typing import Any, Final

import pyarrow as pa


def _all(kind: pa.DataType, *names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names]


_INTEGER: Final = pa.int64()
_REAL: Final = pa.float64()
_TEXT: Final = pa.string()
_PERCENTILES: Final = pa.struct(_all(_REAL, "p50", "p90", "p99", "max"))
_PART: Final = pa.struct([("mean", _REAL), *_PERCENTILES])
_OUTAGES: Final = pa.struct(
    [("count", _INTEGER), *_all(_REAL, "total_ms", "longest_ms"), ("longest_at_ns", _INTEGER)]
)
_MESSAGES: Final = [
    *_all(_INTEGER, "published", "delivered", "undelivered"),
    ("latency_ms", _PERCENTILES),
    ("latency_parts_ms", pa.struct(_all(_PART, "publisher", "network", "retransmission", "broker"))),
]

LINKS: Final = pa.schema(
    [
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
    ]
)
TOPICS: Final = pa.schema(
    [
        ("name", _TEXT),
        *_MESSAGES,
        ("latency_histogram", pa.list_(pa.struct([*_all(_REAL, "from_ms", "to_ms"), ("count", _INTEGER)]))),
    ]
)
PUBLISHERS: Final = pa.schema(_all(_TEXT, "topic", "publisher") + _MESSAGES)
HOPS: Final = pa.schema(
    [
        *_all(_TEXT, "topic", "src_broker", "dst_broker", "src", "dst"),
        *_all(_INTEGER, "messages", "resent", "unacknowledged"),
        ("delay_ms", _PART),
        ("delay_parts_ms", pa.struct(_all(_PART, "broker", "network", "retransmission"))),
        ("age_ms", _PART),
        ("leaves_capture", pa.bool_()),
    ]
)
INTERVALS: Final = pa.schema(
    [
        *_all(_INTEGER, "start_ns", "end_ns", "sent", "lost", "retransmitted"),
        ("goodput_bps", _REAL),
        ("delivered", _INTEGER),
        ("latency_ms", _PERCENTILES),
    ]
)
CLOCKS: Final = pa.schema(_all(_TEXT, "file", "reference") + _all(_REAL, "offset_ms", "uncertainty_ms"))
