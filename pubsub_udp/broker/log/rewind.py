"""Starts a new subscription from a time, by giving it committed offsets further back in the logs.

A log knows the age of its segments only, so reading starts early, and the reader passes over what is too old.
"""

from functools import partial
from math import inf

from pubsub_udp.broker.log.offset_table import OffsetTable
from pubsub_udp.broker.log.open_logs import OpenLog
from pubsub_udp.broker.log.registry import RegisteredSubscription
from pubsub_udp.broker.log.state import LogState
from pubsub_udp.broker.log.topic_log import TopicLog
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.wire.batch import LONGEST_BATCH
from pubsub_udp.wire.control import GapNotice, GapReason


def rewind(
    state: LogState,
    table: OffsetTable,
    registered: RegisteredSubscription,
    subscription: Subscription,
    since: float,
    now: float,
) -> None:
    for topic in registered.among(state.open_logs):
        if topic not in state.open_logs:
            continue
        log = state.logs.by_topic.peek(topic)
        start = max(log.head.start, log.segments.start_within(inf, since - LONGEST_BATCH))
        reader = table.schedulers[subscription].readers.get(topic)
        if reader and reader.since > -inf:  # A ring's client has asked again.
            continue
        if _may_be_cut_short(state, log, since, now):
            subscription.report_gap(topic, GapNotice(GapReason.RETENTION))
        for open_log in table.ready_logs([topic] if start < log.end else ()):
            open_log.close_readers([registered.key], now)
            table.move(open_log, registered.key, start)
            table.add_reader(open_log, registered)
            open_log.readers[registered.key].skip_older_than(
                since, partial(_commit_skipped, table, open_log, registered.key)
            )


def _commit_skipped(table: OffsetTable, open_log: OpenLog, key: int) -> None:
    """Move the offset past what is too old at once, since after a crash the time is no longer known."""
    reader = open_log.readers.get(key)
    if reader and open_log.is_ready and reader.skipped_to > open_log.log.committed[key]:
        table.move(open_log, key, reader.skipped_to)


def _may_be_cut_short(state: LogState, log: TopicLog, since: float, now: float) -> bool:
    """Return whether messages from that time may have been trimmed."""
    segments, settings = log.segments, state.settings
    if segments.newest_dropped >= since:  # A spool's backlog can push out messages that are newer than it.
        return True
    if not log.head.start or (segments.items and segments.items[0].born < since):
        return False
    is_large = (
        2 * segments.bytes > settings.retention_bytes or 2 * state.logs.bytes > settings.total_retention_bytes
    )
    return is_large or log.end - log.head.start >= settings.retention_messages or since < now - settings.keep
