"""Defines the columns of the tables, which the terminal and the HTML report share."""

from collections.abc import Callable
from typing import Final, NamedTuple

from pubsub_udp.analysis.figures import Report, Row, file_span, judged, mean_parts_ms, member
from pubsub_udp.analysis.results import HOP_PARTS, LATENCY_PARTS
from pubsub_udp.analysis.wording import UNKNOWN, TimeFormatter, bit_rate, count, frame_name, number, share


class Column(NamedTuple):
    heading: str
    cell: Callable[[Row], str]
    meaning: str = ""
    optional: bool = False  # a terminal shows it only if there is room


def _counter(heading: str, name: str, meaning: str = "", optional: bool = False) -> Column:
    return Column(heading, lambda row: count(row[name]), meaning, optional)


def _timing(heading: str, group: str, name: str, meaning: str = "", optional: bool = False) -> Column:
    return Column(heading, lambda row: number(member(row, group, name)), meaning, optional)


def _bytes(use: str, meaning: str) -> Column:
    return Column(use, lambda link: count(member(link, "bytes", use)), meaning)


def _mean_part(name: str, group: str = "latency_parts_ms") -> Column:
    heading = "resending" if name == "retransmission" else name
    return Column(heading, lambda row: number(mean_parts_ms(row, group).get(name)), PART_MEANINGS[name], True)


def _user(link: Row) -> str:
    if link["between_brokers"]:
        return f"brokers {link['src_broker'] or UNKNOWN} > {link['dst_broker'] or UNKNOWN}"
    return link["client"] or f"({link['connection'] or link['dialect']})"


def _seconds(file: Row) -> str:
    span = file_span(file)
    return f"{(span.end_ns - span.start_ns) / 1e9:,.3f}" if span else UNKNOWN


PART_MEANINGS: Final = {
    "publisher": "waiting in the publisher",
    "network": "on the network",
    "retransmission": "waiting for retransmissions",
    "broker": "waiting in the broker",
}

_GOODPUT: Final = Column(
    "goodput", lambda row: bit_rate(row["goodput_bps"]), "published data that arrived, counted once", True
)
_LATENCY: Final = tuple(
    _timing(name, "latency_ms", name, optional=name == "p90") for name in ("p50", "p90", "p99", "max")
)

LINK_NAMES: Final = (
    Column("from", lambda link: link["src"]),
    Column("to", lambda link: link["dst"]),
    Column("client", _user),
)
LINK_LOSS: Final = (
    _counter("sent", "sent"),
    _counter("lost", "lost", "never reached the receiver"),
    Column("loss", lambda link: share(link["lost"], judged(link)), "lost, of those whose fate is known"),
    _counter("before", "lost_before", "lost between the sender and the capture point"),
    _counter("after", "lost_after", "lost between the capture point and the receiver"),
    _counter("missed", "missed_by_capture", "reached the receiver, but the capture lacks them", True),
    _counter("undecided", "undecided", "the capture cannot tell whether they arrived", True),
    Column(
        "bursts",
        lambda link: count(member(link, "loss_bursts", "count")),
        "runs of datagrams lost in a row",
        True,
    ),
    Column(
        "outages",
        lambda link: count(member(link, "outages", "count")),
        "times that nothing got through",
        True,
    ),
)
LINK_RECOVERY: Final = (
    _counter("repaired", "repaired", "lost, but a copy or a repair symbol brought their records"),
    _counter("resent", "retransmitted", "repeat earlier content"),
    _counter("needless", "retransmitted_needlessly", "resent although the content had arrived", True),
    _counter("duplicated", "duplicated", "further copies that reached the receiver", True),
    _counter("reordered", "reordered", "overtaken by a later datagram", True),
)
LINK_TIMING: Final = (
    _timing("rtt p50", "rtt_ms", "p50", "the median round trip"),
    _timing("rtt p99", "rtt_ms", "p99"),
    _timing("rtt max", "rtt_ms", "max", optional=True),
    Column(
        "jitter",
        lambda link: number(link["jitter_ms"]),
        "the mean change from one round trip to the next",
        True,
    ),
    _GOODPUT,
)
LINK_BYTES: Final = (
    _bytes("payload", "the messages' payloads and attributes, when first sent"),
    _bytes("headers", "all other bytes of new messages, and handshakes and control packets"),
    _bytes("acks", "acknowledgements"),
    _bytes("repair", "copies and symbols, sent before anything was known to be lost"),
    _bytes("resends", "retransmissions"),
    _bytes("keepalives", "heartbeats and probes"),
    Column("total", lambda link: count(link["bytes"] and sum(link["bytes"].values())), optional=True),
)
ONE_WAY: Final = _timing("one way", "one_way_ms", "p50", "the median delay between two hosts' captures")

TOPIC_NAMES: Final = (Column("topic", lambda topic: topic["name"]),)
PUBLISHER_NAMES: Final = (
    Column("topic", lambda row: row["topic"]),
    Column("publisher", lambda row: row["publisher"] or UNKNOWN),
)
DELIVERIES: Final = (
    _counter("published", "published"),
    _counter("delivered", "delivered", "once for each subscriber"),
    _counter("undelivered", "undelivered", "given up by the broker, or still under way at the end"),
    *_LATENCY,
)
SUBSCRIBER_NAMES: Final = (Column("subscriber", lambda row: row["client"]),)
SUBSCRIBER_FIGURES: Final = (
    _counter("delivered", "delivered"),
    _counter(
        "undelivered",
        "undelivered",
        "given up by the broker, or kept from it by an incident that had not ended",
    ),
    _counter("under way", "under_way", "sent just before the capture or its connection ended", True),
    *_LATENCY,
    Column("lowest rtt", lambda row: number(row["lowest_rtt_ms"]), optional=True),
    _counter("connections", "connections", optional=True),
)
MEAN_PARTS: Final = tuple(_mean_part(name) for name in LATENCY_PARTS)

HOP_NAMES: Final = (
    Column("topic", lambda hop: hop["topic"]),
    Column("from", lambda hop: hop["src_broker"] or hop["src"]),
    Column("to", lambda hop: hop["dst_broker"] or hop["dst"]),
)
HOP_FIGURES: Final = (
    _counter("messages", "messages", "crossed the hop, counted once"),
    _counter("resent", "resent", "their batch was sent again on this hop"),
    _timing("mean", "delay_ms", "mean", "the delay from reaching one broker to reaching the next"),
    _timing("p99", "delay_ms", "p99"),
    _timing("age p99", "age_ms", "p99", "the time from publishing to the end of this hop"),
    *(_mean_part(name, "delay_parts_ms") for name in reversed(HOP_PARTS)),
    _counter("unacked", "unacknowledged", "sent, and never acknowledged on this hop", True),
    _timing("age p50", "age_ms", "p50", "the median time from publishing to the end of this hop", True),
)

INTERVAL_FIGURES: Final = (
    _counter("sent", "sent"),
    _counter("lost", "lost"),
    Column("loss", lambda row: share(row["lost"], row["sent"])),
    _counter("resent", "retransmitted"),
    _counter("delivered", "delivered"),
    *_LATENCY[:3],
    _LATENCY[3]._replace(optional=True),
    _GOODPUT,
)

FILE_NAMES: Final = (Column("file", lambda file: file["path"]),)
FILE_FIGURES: Final = (
    Column("format", lambda file: file["format"] or UNKNOWN, optional=True),
    _counter("frames", "frames"),
    _counter("UDP datagrams", "udp_datagrams"),
    _counter("UDP bytes", "udp_payload_bytes", optional=True),
    Column("seconds", _seconds),
)


def event_names(timeline: TimeFormatter) -> tuple[Column, ...]:
    return (
        Column("second", lambda event: timeline.offset(event["time_ns"])),
        Column("client", lambda event: event["client"] or f"{event['src']} to {event['dst']}"),
        Column("event", _event),
    )


def event_frame(report: Report) -> Column:
    return Column("frame", lambda event: frame_name(report, event["file"], event["frame"]))


def _event(event: Row) -> str:
    missed = f" of {count(event['missed'])}" if event["missed"] else ""
    address = f" to {event['dst']}" if event["kind"] == "address changed" else ""
    return f"{event['kind']}{missed}{address}" + (f" ({event['reason']})" if event["reason"] else "")


def interval_start(timeline: TimeFormatter) -> tuple[Column, ...]:
    return (
        Column("second", lambda row: timeline.offset(row["start_ns"])),
        Column("UTC", lambda row: timeline.time_of_day(row["start_ns"]), optional=True),
    )
