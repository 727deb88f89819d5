"""Publishes the broker's own messages: arrivals and departures under `$clients/`, wills, and the trace."""

import json
from collections import Counter, deque
from collections.abc import Callable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.idle_topics import Topic
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.logged_event import LoggedEvent
from pubsub_udp.broker.publishing import Publishing
from pubsub_udp.broker.receipt import DONE
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscriptions import Subscriptions
from pubsub_udp.broker.topics import Topics
from pubsub_udp.matching.names import MAX_NAME_BYTES
from pubsub_udp.wire.attributes import encode_attributes
from pubsub_udp.wire.batch import Contents, decode_batch_head, encode_batch
from pubsub_udp.wire.control import TRACE_TOPIC, GapReason, Will

PREFIX: Final = "$clients/"
TRACE_BATCH: Final = 100  # events
REMEMBERED_ABSENT: Final = 10_000
MAX_DUE_WILLS: Final = 10_000


class Presence:
    def __init__(
        self,
        context: Context,
        topics: Topics,
        log: MessageLog,
        subscriptions: Subscriptions,
        publishing: Publishing,
    ) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by event and reason
        self._context = context
        self._topics = topics
        self._log = log
        self._subscriptions = subscriptions
        self._publishing = publishing
        self._trace_stream = context.random.getrandbits(64) or 1
        self._traced = 0
        self._absent: dict[int, None] = {}  # This broker has announced these instances as away or gone.
        self._due_wills: deque[tuple[str, Will]] = deque(maxlen=MAX_DUE_WILLS)  # with their clients' names

    def announce(self, session: Session, event: str, reason: str, now: float) -> None:
        self.counts[event, reason] += 1
        self.write_to_log(session, event, reason)
        if not self._is_ours_to_announce(session, reason):
            return
        self._absent.pop(session.instance, None)
        if reason in ("away", "gone"):
            self._absent[session.instance] = None
            if len(self._absent) > REMEMBERED_ABSENT:
                del self._absent[next(iter(self._absent))]
        topic = (PREFIX + session.name).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
        # No log keeps the announcement for a subscriber that is still on its way here.
        self._log.offsets.report_gap_to_absent(topic, GapReason.CUT_OFF)
        if self._subscriptions.groups_for(topic) or self._context.forwarder.may_be_wanted(topic):
            facts = {"client": session.name, "event": event, "reason": reason, "address": session.address}
            contents = Contents([json.dumps(facts, ensure_ascii=False).encode()], [encode_attributes(facts)])
            # The topic is not entered in the table, which would then grow with every client that ever came.
            self._publish(Topic(topic, 0), self._context.settings.name, contents, now)

    def write_to_log(self, session: Session, event: str, reason: str) -> None:
        name, address, key = session.name, session.address, session.key_name or None
        text = f"{name!r} {event}: {reason} ({address}{f', key {key!r}' if key else ''})"
        entry = LoggedEvent(text, event, reason=reason, client=name, address=address, key=key)
        self._context.logger.info("%s", entry)

    def report_lost_announcements(self, is_ours_to_warn: Callable[[str], bool]) -> None:
        """Give a gap to those who watch presence, since a failed broker's last announcements are lost."""
        self._log.offsets.report_gap_to_watchers(PREFIX, is_ours_to_warn)

    def publish_will(self, client: str, will: Will, now: float) -> None:
        placement, log = self._context.placement, self._log
        if not placement.owns(will.topic):
            return  # Its client may be alive at the new owner, or have said goodbye there.
        if (
            placement.unavailable_reason(will.topic)
            or log.read_problem(None)
            or log.bookkeeping_shortage(will.topic)
        ):
            self._due_wills.append((client, will))
        elif self._topics.use(will.topic) == DONE:
            self._publish(self._topics.by_name[will.topic], client, Contents([will.payload]), now)

    def publish_due_wills(self, now: float) -> None:
        """Try again the wills that came due while their topics could not be used."""
        for _ in range(len(self._due_wills)):
            self.publish_will(*self._due_wills.popleft(), now)

    def publish_trace(self, now: float) -> None:
        trace, name = self._context.trace, self._context.settings.name
        events, trace.events = trace.events, []
        for start in range(0, len(events), TRACE_BATCH):
            lines = [
                json.dumps({"broker": name, **event}, ensure_ascii=False).encode()
                for event in events[start : start + TRACE_BATCH]
            ]
            body = encode_batch(self._trace_stream, self._traced + 1, 0, name.encode(), Contents(lines))
            self._traced += len(lines)
            self._subscriptions.deliver(TRACE_TOPIC, Batch(decode_batch_head(body), body, now, now), now)

    def _is_ours_to_announce(self, session: Session, reason: str) -> bool:
        """In a ring, the owner of a client's name announces it. A former owner finishes what it has begun."""
        placement = self._context.placement
        if session.instance in self._absent or session.away_at <= session.watched_until:
            return True
        follows_its_name = reason == "connected" and session.is_returning and placement.awaits_clients
        return placement.owns(session.name) and not follows_its_name

    def _publish(self, topic: Topic, publisher: str, contents: Contents, now: float) -> None:
        batch = Batch.of_one(self._context.random.getrandbits(64), 1, publisher, contents, now)
        self._publishing.distribute(topic, batch, now)
