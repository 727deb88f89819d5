"""Keeps in the logs what the peers in reach may still lack, under one committed offset for them all.

That is each batch that the outbox has not confirmed. It is also what was confirmed in the last seconds,
because the far side of a cut may notice it first, and take subscriptions that this broker does not hear of.
A peer that leaves gets these offsets as its own, and after a restart every peer does.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final

from pubsub_udp.broker.background import BackgroundJobs, Work
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.log.storage import IN_REACH
from pubsub_udp.cluster.tree.outbox import Outbox
from pubsub_udp.matching.names import ALL_LEVELS
from pubsub_udp.transport.node import NEVER

STEPS: Final = 4  # An offset moves so many times while a cut can go unnoticed.
MOVE_WORK: Final = 10  # Moving an offset takes as long as so many rows of a table.


@dataclass(slots=True)
class _Topic:
    end: int = 0  # the offset after the last batch of this broker's publishers
    confirmed: deque[tuple[float, int]] = field(default_factory=deque)  # up to where, at which time


class UnconfirmedOffsets:
    def __init__(self, log: MessageLog, outbox: Outbox, jobs: BackgroundJobs) -> None:
        self._offsets = log.peers
        self._outbox = outbox
        self._jobs = jobs
        self._topics: dict[str, _Topic] = {}
        self._move_at = 0.0

    def start(self, peers: Collection[int]) -> None:
        """Hand what the last run has left to the peers, which are all out of reach now."""
        self._offsets.save(IN_REACH, "", [ALL_LEVELS], NEVER, 0)
        self.copy_to(peers)
        for topic in self._offsets.topics(IN_REACH):
            self._offsets.drop(topic, IN_REACH)

    def on_published(self, topic: str, batch: Batch, absent: Collection[int]) -> int:
        """Keep a batch that has just been appended, also for the absent peers, and return the log's end."""
        if (known := self._topics.get(topic)) is None:
            known = self._topics[topic] = _Topic()
            start = max(batch.offset, self._offsets.log(topic).head.start)
            self._offsets.lower(topic, [IN_REACH, *absent], start)
        known.end = self._offsets.log(topic).end
        return known.end

    def copy_to(self, peers: Collection[int]) -> None:
        for topic in self._offsets.topics(IN_REACH) if peers else ():
            self._offsets.lower(topic, peers, self._offsets.log(topic).committed[IN_REACH])

    def review(self, detection_time: float, now: float) -> None:
        if self._topics and now >= self._move_at and self not in self._jobs.running:
            self._move_at = now + detection_time / STEPS
            self._jobs.run(self, self._move_all(now - detection_time))

    def _move_all(self, horizon: float) -> Work[None]:
        for name, topic in list(self._topics.items()):
            unconfirmed, offset = self._outbox.start_of_first_unconfirmed(name), None
            while topic.confirmed and topic.confirmed[0][0] <= horizon:
                _, offset = topic.confirmed.popleft()
            topic.confirmed.append((self._jobs.now, topic.end if unconfirmed is None else unconfirmed))
            if offset == topic.end and unconfirmed is None:
                del self._topics[name]
                self._offsets.drop(name, IN_REACH)
            elif offset is not None and offset > self._offsets.log(name).committed[IN_REACH]:
                self._offsets.move(name, IN_REACH, offset)
            yield MOVE_WORK
