"""Reads the core's figures, so that metrics, the simulator and tests need not know its tables."""

from typing import NamedTuple

from pubsub_udp.broker.core import BrokerCore


class Counters(NamedTuple):
    topics: int
    patterns: int  # that this broker's clients subscribe to, apart from the trace
    streams: int  # whose cursors are remembered
    durable: int
    queued_bytes: int
    history_bytes: int
    # The rest count from the broker's start.
    published: int
    delivered: int
    missed: int
    requests: int
    client_events: dict[tuple[str, str], int]  # by event and reason


def counters(core: BrokerCore) -> Counters:
    backlog = core.subscriptions.backlog
    return Counters(
        topics=len(core.topics.by_name),
        patterns=core.subscriptions.pattern_counts.total() - core.context.trace.watchers,
        streams=len(core.publishing.cursors),
        durable=core.log.offsets.registry.durable_count,
        queued_bytes=backlog.total,
        history_bytes=core.log.history.bytes,
        published=core.publishing.published,
        delivered=backlog.delivered,
        missed=backlog.missed,
        requests=core.commands.calls_made,
        client_events=core.presence.counts,
    )


def overfull_queues(core: BrokerCore, now: float) -> dict[tuple[str, int], int]:
    """Return the bytes of each subscription that is over its limit, and neither waited for nor shed.

    Durable subscriptions and groups' members are left out. They get a window at a time, and never shed it.
    """
    backlog = core.subscriptions.backlog
    assert sum(each.queued_bytes for each in backlog.subscriptions) == backlog.total, "queues are miscounted"
    return {
        (each.client, each.number): each.queued_bytes
        for each in backlog.subscriptions
        if each.queued_bytes > backlog.limit_for_each
        and each.droppable_batches > 1
        and not (each.is_durable or each.is_member or each.holds_back(now))
    }


def last_held(core: BrokerCore, topic: str, stream: int) -> int:
    """Return the index of the stream's last message that the broker has taken, as owner or as a replica."""
    if log := core.log.state.logs.by_topic.get(topic):
        return log.cursors.get(stream, 0)
    return dict(core.publishing.cursors.most_recent(100)).get(stream, 0)
