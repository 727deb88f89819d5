"""Counts the messages that a broker never got round to sending to a subscriber."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.stages import client_tables, message_tables
from pubsub_udp.analysis.stages.client_tables import Skipped, Unsent
from pubsub_udp.analysis.stages.message_tables import Progress, Role, StreamChannel, StreamSpan


def write_progress(topic: str, channels: Sequence[StreamChannel], group: Group, output: Collector) -> None:
    """Tell the topic how far the stream in `group` got, and how far each subscriber got in it."""
    key, filtering = (fingerprint(topic),), set(group.rows(message_tables.FILTERING_CLIENTS))
    last, last_ns = max(group.array(message_tables.LAST_ARRIVALS).tolist(), default=(0, 0))
    first, first_ns = min(each.first for each in channels), min(each.first_ns for each in channels)
    output.write(message_tables.STREAM_SPANS, key, StreamSpan(first_ns, last_ns, max(last - first + 1, 0)))
    by_client = defaultdict(list)
    for channel in channels:
        if channel.role == Role.DELIVERING:
            by_client[channel.client].append(channel)
    for client, own in by_client.items():
        latest = max(own, key=lambda each: (each.last_ns, each.has_ended))
        behind = max(last - max(each.last for each in own), 0)
        progress = Progress(client, latest.last_ns, latest.has_ended, client in filtering, behind)
        output.write(message_tables.PROGRESS, key, progress)
        if client not in filtering:
            output.write(client_tables.SKIPPED, (client,), *_skipped(own))


def _skipped(channels: Sequence[StreamChannel]) -> Iterator[Skipped]:
    reached = min(each.first for each in channels)
    for first, last, first_ns in sorted((each.first, each.last, each.first_ns) for each in channels):
        if first > reached + 1:
            yield Skipped(first - reached - 1, first_ns)
        reached = max(reached, last)


def write_unsent(group: Group, output: Collector) -> None:
    """Tell each subscriber how many of the topic's messages came after the last that it was sent.

    A stream that began after a subscriber's last message was meant for it too.

    Nothing is counted for one with a filter, since a capture cannot tell which of the messages it wanted."""
    spans = sorted(group.rows(message_tables.STREAM_SPANS))
    last_ns = max((span.last_ns for span in spans), default=0)
    earlier = [0, *accumulate(span.messages for span in spans)]
    rate = earlier[-1] / max(last_ns - spans[0].first_ns, 1) if spans else 0
    by_client = defaultdict(list)
    for progress in group.rows(message_tables.PROGRESS):
        by_client[progress.client].append(progress)
    for client, own in by_client.items():
        latest = max(own)
        if not latest.has_ended and not any(each.is_filtered for each in own):
            later = earlier[-1] - earlier[bisect_right(spans, latest.last_ns, key=lambda span: span.first_ns)]
            if messages := later + sum(each.behind for each in own):
                output.write(
                    client_tables.UNSENT, (client,), Unsent(messages, last_ns - latest.last_ns, last_ns, rate)
                )
