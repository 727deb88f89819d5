"""Loss, round trips and latency from packet captures, on Spark. See docs/analysis.md."""

from pubsub_udp.analysis.metrics import links, topics
from pubsub_udp.analysis.report import analyze
from pubsub_udp.analysis.source import read_packets

__all__ = ["analyze", "links", "read_packets", "topics"]
