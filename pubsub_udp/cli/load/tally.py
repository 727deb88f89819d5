"""Check and count what one subscriber gets, in memory that does not grow with the messages."""

import struct
from typing import Any, Final

from pubsub_udp.cli.load.latencies import Latencies
from pubsub_udp.cli.load.payloads import HEAD_SIZE, Payloads
from pubsub_udp.cli.load.plan import Plan

_BATCH: Final = 1024


class Tally:
    def __init__(self, plan: Plan) -> None:
        self.delivered = 0
        self.disordered = 0  # came again, or after a later one of its stream
        self.damaged = 0
        self.last_at = 0.0
        self._messages = plan.messages
        self._topics = [name for name in plan.topic_names() for _ in range(plan.publishers)]  # by stream
        self._latest = [-1] * len(self._topics)
        payloads = Payloads(plan)
        self._read_head, self._bodies = payloads.read_head, payloads.bodies
        self._ages: list[float] = []
        self._latencies = Latencies()

    def take(self, topic: str, payload: bytes, now: float) -> None:
        try:
            number, sent_at = self._read_head(payload[:HEAD_SIZE])
        except (struct.error, ValueError):
            self.damaged += 1
            return
        stream = number % len(self._latest)
        if not (
            number < self._messages
            and 0.0 <= sent_at <= now
            and topic == self._topics[stream]
            and payload[HEAD_SIZE:] == self._bodies[number % len(self._bodies)]
        ):
            self.damaged += 1
        elif number <= self._latest[stream]:
            self.disordered += 1
        else:
            self._latest[stream] = number
            self.delivered += 1
            self.last_at = now
            self._ages.append(now - sent_at)
            if len(self._ages) == _BATCH:
                self._count_ages()

    def result(self) -> dict[str, Any]:
        self._count_ages()
        return {
            "delivered": self.delivered,
            "disordered": self.disordered,
            "damaged": self.damaged,
            "last_at": self.last_at,
            "latencies": (list(self._latencies.counts.items()), self._latencies.longest),
        }

    def _count_ages(self) -> None:
        self._latencies.add(self._ages)
        self._ages.clear()
