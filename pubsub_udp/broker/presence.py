"""What the broker publishes itself: arrivals and departures under `$clients/`, last wills, and its trace."""

import json
from collections import Counter, deque
from collections.abc import Callable
from random import Random
from typing import Final

from pubsub_udp.broker.answer import DONE
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange, Topic
from pubsub_udp.broker.session import Member
from pubsub_udp.matching.names import MAX_NAME_BYTES
from pubsub_udp.transport.node import Log
from pubsub_udp.wire.attributes import encode_attributes
from pubsub_udp.wire.batch import Contents, decode_batch_head, encode_batch
from pubsub_udp.wire.control import TRACE_TOPIC, GapReason, Will

PREFIX: Final = "$clients/"
TRACE_BATCH: Final = 100  # events
REMEMBERED_ABSENT: Final = 10_000
MAX_DUE_WILLS: Final = 10_000


class Presence:
    def __init__(self, exchange: Exchange, random: Random, log: Log) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by event and reason
        self._exchange = exchange
        self._random = random
        self._log = log
        self._trace_stream = random.getrandbits(64) or 1
        self._traced = 0
        self._absent: dict[int, None] = {}  # instances that this broker has announced as away or gone
        self._due_wills: deque[tuple[str, Will]] = deque(maxlen=MAX_DUE_WILLS)  # with their clients' names

    def announce(self, member: Member, event: str, reason: str, now: float) -> None:
        self.counts[event, reason] += 1
        self._log.info("%r %s: %s (%s)", member.name, event, reason, member.address)
        if not self._is_ours_to_tell(member, reason):
            return
        self._absent.pop(member.instance, None)
        if reason in ("away", "gone"):
            self._absent[member.instance] = None
            if len(self._absent) > REMEMBERED_ABSENT:
                del self._absent[next(iter(self._absent))]
        # The topic is not entered in the table, which would then grow with every client that ever came.
        topic = Topic((PREFIX + member.name).encode()[:MAX_NAME_BYTES].decode(errors="ignore"), 0)
        if self._exchange.journal:  # no log keeps it for a subscriber that is still on its way here
            self._exchange.journal.subscribers.tell_absent(topic.name, GapReason.CUT_OFF)
        if self._exchange.groups_of(topic) or self._exchange.federation.may_be_wanted(topic.name):
            facts = {"client": member.name, "event": event, "reason": reason, "address": member.address}
            contents = Contents([json.dumps(facts, ensure_ascii=False).encode()], [encode_attributes(facts)])
            self._publish(topic, self._exchange.settings.name, contents, now)

    def admit_loss(self, is_ours_to_warn: Callable[[str], bool]) -> None:
        """No log keeps announcements, so those that a failed broker had still to make are lost."""
        if journal := self._exchange.journal:
            enrolments = journal.subscribers.enrolments
            for enrollee in enrolments.by_key.values():
                is_watching = any(each.startswith(PREFIX) for each in enrollee.patterns)
                if is_watching and is_ours_to_warn(enrollee.client):
                    enrolments.tell_gap(enrollee, GapReason.CUT_OFF)

    def publish_will(self, member: Member, will: Will, now: float) -> None:
        self._publish_or_postpone(member.name, will, now)

    def publish_due_wills(self, now: float) -> None:
        """Those that came due while their topics could not be used."""
        for _ in range(len(self._due_wills)):
            self._publish_or_postpone(*self._due_wills.popleft(), now)

    def publish_trace(self, now: float) -> None:
        trace, name = self._exchange.trace, self._exchange.settings.name
        events, trace.events = trace.events, []
        for start in range(0, len(events), TRACE_BATCH):
            lines = [
                json.dumps({"broker": name, **event}, ensure_ascii=False).encode()
                for event in events[start : start + TRACE_BATCH]
            ]
            body = encode_batch(self._trace_stream, self._traced + 1, 0, name.encode(), Contents(lines))
            self._traced += len(lines)
            self._exchange.deliver(Topic(TRACE_TOPIC, 0), Batch(decode_batch_head(body), body, now, now), now)

    def _is_ours_to_tell(self, member: Member, reason: str) -> bool:
        """In a ring, the owner of a client's name tells of it. A former one finishes what it has begun."""
        federation = self._exchange.federation
        if member.instance in self._absent or member.away_at <= member.watched_until:
            return True
        follows_its_name = reason == "connected" and member.is_returning and federation.awaits_clients
        return federation.owns(member.name) and not follows_its_name

    def _publish_or_postpone(self, client: str, will: Will, now: float) -> None:
        exchange = self._exchange
        if not exchange.federation.owns(will.topic):
            return  # its client may be alive at the new owner, or have said goodbye there
        journal = exchange.journal
        if exchange.federation.obstacle(will.topic) or (
            journal and (journal.opener.reading or journal.bookkeeping_shortage(will.topic))
        ):
            self._due_wills.append((client, will))
        elif exchange.use(will.topic) == DONE:
            self._publish(exchange.topics[will.topic], client, Contents([will.payload]), now)

    def _publish(self, topic: Topic, publisher: str, contents: Contents, now: float) -> None:
        batch = Batch.of_one(self._random.getrandbits(64), 1, publisher, contents, now)
        self._exchange.publish(topic, batch, now)
