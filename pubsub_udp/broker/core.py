"""The broker's core. It knows no client's protocol, touches no socket, and reads no clock.

It meets the rest at four seams:
- Messages come in through `publishing.publish`, and all other requests through `requests.submit`.
- Messages go out through a front end's `Sink` (`sink.py`).
- Messages are kept in the `MessageLog` that it is given (`log/message_log.py`).
- Other brokers are behind the interfaces of `cluster.py`.
"""

from collections.abc import Callable
from typing import Any, Final

from pubsub_udp.broker.commands import Commands
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.groups.table import Groups
from pubsub_udp.broker.listings import Listings
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.presence import Presence
from pubsub_udp.broker.publishing import Publishing
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.broker.subscriptions import Subscriptions
from pubsub_udp.broker.topics import Topics
from pubsub_udp.wire.control import GapNotice, GapReason
from pubsub_udp.wire.topic_state import TopicState

TIDY_INTERVAL: Final = 30.0  # A queue or a channel that has been unused for this long may be removed.


class BrokerCore:
    def __init__(self, context: Context, topics: Topics, log: MessageLog) -> None:
        self.context = context
        self.topics = topics
        self.log = log
        self.subscriptions = Subscriptions(context, topics, log)
        self.publishing = Publishing(context, topics, log, self.subscriptions)
        self.groups = Groups(context, log, self.subscriptions)
        self.commands = Commands(context)
        self.presence = Presence(context, topics, log, self.subscriptions, self.publishing)
        self.sessions = Sessions(context, topics, self.subscriptions, self.commands, self.presence)
        self.listings = Listings(context.jobs)
        # Front ends and the cluster enter functions here that add their own figures to the status.
        self.status_sources: list[Callable[[dict[str, Any]], None]] = []
        # A front end whose clients hold no names enters a function that evicts one, if it is there.
        self.evictors: list[Callable[[str, float], bool]] = [self.sessions.evict]
        # Whoever runs the broker sets this. Spools ask for it, since a sensor's own clock may be wrong.
        self.wall_clock: Callable[[], float] | None = None
        self._tidy_at = 0.0

    def unavailable_reason(self, topic: str | None) -> str | None:
        """Return why the topic, or with None one of this broker's topics, cannot be used at present."""
        return self.context.placement.unavailable_reason(topic) or self.log.read_problem(topic)

    def drop_topic(self, name: str) -> None:
        """Remove a topic and its messages at this broker, and give each of its subscribers a gap."""
        for subscription in self.subscriptions.to(name):
            subscription.report_gap(name, GapNotice(GapReason.TOPIC_DROPPED))
        for session in self.topics.advertisements.by_session:
            self.topics.advertisements.withdraw_implicit(session, name)
        self.topics.remove(name, TopicState.DROPPED)

    def is_drained(self, now: float) -> bool:
        """Return whether all that was confirmed is written, and has reached each subscriber that listens."""
        sinks = [each.session.sink for each in self.subscriptions.backlog.subscriptions]
        return self.log.is_drained and not any(sink and sink.is_responsive(now) for sink in sinks)

    def review(self, now: float) -> None:
        """Act on what only the passing of time changes. Call this twice a second."""
        self.topics.review(now)
        for subscription in list(self.subscriptions.backlog.subscriptions):
            subscription.review(now)
        self.sessions.review(now)
        self.groups.review(now)
        self.log.review(now)
        if now >= self._tidy_at:
            self._tidy_at = now + TIDY_INTERVAL
            for subscription in self.subscriptions:
                subscription.retire_idle_queues(now)

    def advance(self, now: float) -> None:
        """Do a slice of the work that waits. Call this before the front ends send."""
        if self.context.jobs.running:
            self.context.jobs.advance(now)
        if self.log.is_persistent:
            self.log.advance(now)
        if self.context.trace.events:
            self.presence.publish_trace(now)
        if self.groups.busy:
            self.groups.advance(now)

    def has_work(self, now: float) -> bool:
        context, log = self.context, self.log
        is_busy = context.jobs.running or context.trace.events or self.groups.busy
        return bool(is_busy or (log.is_persistent and log.has_work(now)))
