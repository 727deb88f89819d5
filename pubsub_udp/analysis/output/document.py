"""The JSON document's shape, as Arrow schemas."""

from typing import Any, Final

import pyarrow as pa

from pubsub_udp.analysis.output.figures import HOP_PARTS, LATENCY_PARTS, Report


def _fields(kind: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names.split()]


_TEXT, _INTEGER, _REAL = pa.string(), pa.int64(), pa.float64()
_PERCENTILES: Final = pa.struct(_fields(_REAL, "p50 p90 p99 max"))
_PART: Final = pa.struct(_fields(_REAL, "mean p50 p90 p99 max"))
_OUTAGES: Final = pa.struct(
    [("count", _INTEGER), *_fields(_REAL, "total_ms longest_ms"), ("longest_at_ns", _INTEGER)]
)
_EXAMPLE: Final = pa.struct([*_fields(_TEXT, "event file"), *_fields(_INTEGER, "frame time_ns")])
_BUCKET: Final = pa.struct([*_fields(_REAL, "from_ms to_ms"), ("count", _INTEGER)])
_DELIVERIES: Final = [
    *_fields(_INTEGER, "published delivered undelivered"),
    ("latency_ms", _PERCENTILES),
    ("latency_parts_ms", pa.struct([(name, _PART) for name in LATENCY_PARTS])),
]

# Times stay integers: Spark refuses Parquet timestamps in nanoseconds.
SCHEMAS: Final = {
    "files": pa.schema(
        [
            *_fields(_TEXT, "path format"),
            *_fields(_INTEGER, "frames udp_datagrams udp_payload_bytes cut_datagrams first_ns last_ns"),
            ("busiest_ports", pa.list_(pa.struct(_fields(_INTEGER, "port udp_datagrams")))),
            ("problem", _TEXT),
        ]
    ),
    "links": pa.schema(
        [
            *_fields(_TEXT, "src dst connection client dialect src_broker dst_broker"),
            *_fields(pa.bool_(), "between_brokers sealed"),
            *_fields(_INTEGER, "sent lost lost_before lost_after undecided missed_by_capture"),
            *_fields(_INTEGER, "retransmitted duplicated reordered retransmitted_needlessly"),
            ("loss_bursts", pa.struct(_fields(_INTEGER, "count longest"))),
            ("outages", _OUTAGES),
            *_fields(_PERCENTILES, "rtt_ms one_way_ms"),
            *_fields(_REAL, "jitter_ms goodput_bps"),
            *_fields(_INTEGER, "first_ns last_ns"),
            ("examples", pa.list_(_EXAMPLE)),
        ]
    ),
    "topics": pa.schema([("name", _TEXT), *_DELIVERIES, ("latency_histogram", pa.list_(_BUCKET))]),
    "publishers": pa.schema([*_fields(_TEXT, "topic publisher"), *_DELIVERIES]),
    "hops": pa.schema(
        [
            *_fields(_TEXT, "topic src_broker dst_broker src dst"),
            *_fields(_INTEGER, "messages resent unacknowledged"),
            ("delay_ms", _PART),
            ("delay_parts_ms", pa.struct([(name, _PART) for name in HOP_PARTS])),
            ("age_ms", _PART),
            ("leaves_capture", pa.bool_()),
        ]
    ),
    "intervals": pa.schema(
        [
            *_fields(_INTEGER, "start_ns end_ns sent lost retransmitted"),
            ("goodput_bps", _REAL),
            ("delivered", _INTEGER),
            ("latency_ms", _PERCENTILES),
        ]
    ),
    "clocks": pa.schema([*_fields(_TEXT, "file reference"), *_fields(_REAL, "offset_ms uncertainty_ms")]),
}


def completed(report: Report) -> Report:
    """Takes an absent figure for an unknown one, so that a trimmed document can be shown too."""
    document: dict[str, Any] = {
        "window": dict.fromkeys(("since_ns", "until_ns", "interval_s")) | report.get("window", {})
    }
    for name, schema in SCHEMAS.items():
        unknown: Report = {field.name: [] if pa.types.is_list(field.type) else None for field in schema}
        document[name] = [{**unknown, **row} for row in report.get(name, ())]
    return document
