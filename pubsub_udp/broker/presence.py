"""What the broker publishes itself: arrivals and departures under `$clients/`, last wills, and its trace."""

import json
from collections import Counter
from random import Random
from typing import Final

from pubsub_udp.broker.answer import DONE
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange, Topic
from pubsub_udp.broker.member import Member
from pubsub_udp.matching.names import MAX_NAME_BYTES
from pubsub_udp.transport.node import Log
from pubsub_udp.wire.attributes import encode_attributes
from pubsub_udp.wire.batch import Contents, decode_batch_head, encode_batch
from pubsub_udp.wire.control import TRACE_TOPIC, Will

PREFIX: Final = "$clients/"
TRACE_BATCH: Final = 100  # events


class Presence:
    def __init__(self, exchange: Exchange, random: Random, log: Log) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()  # by event and reason
        self._exchange = exchange
        self._random = random
        self._log = log
        self._trace_stream = random.getrandbits(64) or 1
        self._traced = 0

    def announce(self, member: Member, event: str, reason: str, now: float) -> None:
        self.counts[event, reason] += 1
        self._log.info("%r %s: %s (%s)", member.name, event, reason, member.address)
        if not self._exchange.federation.owns(member.name):
            return
        # The topic is not entered in the table, which would then grow with every client that ever came.
        topic = Topic((PREFIX + member.name).encode()[:MAX_NAME_BYTES].decode(errors="ignore"), 0)
        if self._exchange.groups_of(topic) or self._exchange.federation.may_be_wanted(topic.name):
            facts = {"client": member.name, "event": event, "reason": reason, "address": member.address}
            contents = Contents([json.dumps(facts, ensure_ascii=False).encode()], [encode_attributes(facts)])
            self._publish(topic, self._exchange.settings.name, contents, now)

    def publish_will(self, member: Member, will: Will, now: float) -> None:
        if not self._exchange.federation.obstacle(will.topic) and self._exchange.use(will.topic) == DONE:
            self._publish(self._exchange.topics[will.topic], member.name, Contents([will.payload]), now)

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

    def _publish(self, topic: Topic, publisher: str, contents: Contents, now: float) -> None:
        batch = Batch.of_one(self._random.getrandbits(64), 1, publisher, contents, now)
        self._exchange.publish(topic, batch, now)
