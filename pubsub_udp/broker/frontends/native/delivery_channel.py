"""Sends one of the core's delivery queues over one channel of a connection."""

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.transport.outbound import Outbound
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.control import CREATION, GAP, PACKED_LOG_POSITION, Creation
from pubsub_udp.wire.header import Kind


class DeliveryChannel:
    """The transport takes a record only when it can send it, so a slow client's backlog stays in the core."""

    def __init__(self, queue: DeliveryQueue, outbound: Outbound) -> None:
        creation = CREATION.encode(Creation(queue.topic, subscription=queue.subscription))
        self.channel = outbound.open_channel(self, creation, queue.nice)
        self._queue = queue
        self._credit_rises = self._acked_bytes = 0

    @property
    def awaits_application(self) -> bool:
        return self.channel.out_of_credit and not self.channel.has_unacked

    def has_progressed(self, counts_acks: bool) -> bool:
        """Return whether the client has given credit, or acknowledged anything, since the last call."""
        rises, acked = self._credit_rises, self._acked_bytes
        self._credit_rises, self._acked_bytes = self.channel.credit_rises, self.channel.acked_bytes
        return self._credit_rises > rises or (counts_acks and self._acked_bytes > acked)

    def take(self, now: float) -> Record | None:
        item = self._queue.take(now)
        if isinstance(item, Batch):
            body = item.body
            if self._queue.is_durable:
                body += PACKED_LOG_POSITION.pack(item.log_id, item.offset)
            return Record(Kind.PUBLICATION, body, item.born)
        return Record(Kind.GAP, GAP.encode(item), now) if item else None

    def delivered(self, record: Record, now: float) -> None:
        self._queue.acknowledge(now)
