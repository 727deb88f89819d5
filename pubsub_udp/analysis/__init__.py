"""Measures loss, round trips and latency from packet captures, on Spark. See docs/reference/spark.md."""

from pubsub_udp.analysis.data_source import register
from pubsub_udp.analysis.dataframes import datagrams, events, messages
from pubsub_udp.analysis.metrics import (
    align_clocks,
    clocks,
    hops,
    intervals,
    links,
    publishers,
    subscribers,
    topics,
    verdicts,
)
from pubsub_udp.analysis.output.folder import write_folder
from pubsub_udp.analysis.report import analyze
from pubsub_udp.analysis.source import read_packets

__all__ = [
    "align_clocks",
    "analyze",
    "clocks",
    "datagrams",
    "events",
    "hops",
    "intervals",
    "links",
    "messages",
    "publishers",
    "read_packets",
    "register",
    "subscribers",
    "topics",
    "verdicts",
    "write_folder",
]
