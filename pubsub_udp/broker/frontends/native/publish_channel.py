"""A publisher's channel at the broker: takes each batch once, confirms it, and returns its credit."""

from collections import deque
from typing import Final, NamedTuple

from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.availability import PASSING_OBSTACLE
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.permissions import denial
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.session import Member
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.batch import decode_batch_head, stream_id
from pubsub_udp.wire.control import OUTCOME, Code, Creation, Outcome
from pubsub_udp.wire.header import Kind

MAX_REASON: Final = 400  # bytes; a notice has to fit the smallest datagram


class _Open(NamedTuple):
    receipt: Receipt
    cost: int
    last: int
    reason: str  # for a refusal


class PublishChannel:
    """A slow subscriber delays the confirmation too, or ever new publishers would never feel it."""

    def __init__(
        self,
        creation: Creation,
        member: Member,
        channel: int,
        connection: Connection,
        exchange: Exchange,
        others: int,
    ) -> None:
        self._topic = topic = creation.name
        self._proven_stream = stream_id(creation.request, member.name.encode(), topic)
        self._member = member
        self._channel = channel
        self._connection = connection
        self._exchange = exchange
        self._stream = 0
        self._confirmed = 0
        self._open: deque[_Open] = deque()
        self._is_taking = True
        self._has_refused = False
        try:
            check_topic(topic)
        except InvalidArgument as error:
            self._refuse(Code.INVALID, str(error))
            return
        if member.key and not member.key.may_publish(topic):
            self._refuse(Code.DENIED, denial(member.key, f"publish on {topic!r}"))
        elif refusal := exchange.limits.refusal("max_client_topics", others + 1):
            self._refuse(*refusal)

    def receive(self, incoming: Incoming, now: float) -> None:
        if not self._is_taking or not self._exchange.accepting:
            self._connection.inbound.release(self._channel, cost(len(incoming.body)), now)
            return
        receipt = Receipt(self._confirm)
        try:
            head = decode_batch_head(incoming.body)
            if head.publisher != self._member.name:
                raise MalformedPacket("a batch bears another client's name")
            if self._member.key and head.stream != self._proven_stream:  # it could silence another's stream
                raise MalformedPacket("a batch's stream id is not derived from its publisher and topic")
        except MalformedPacket as error:
            # Confirmations are cumulative, so going on would confirm the bad batch too.
            self._is_taking = False
            self._open.append(_Open(receipt, cost(len(incoming.body)), 0, str(error)))
            receipt.release(now, Code.INVALID)
            raise
        batch = Batch(head, incoming.body, incoming.born, now, self._member.nice)
        code, reason = self._take(batch, receipt, now)
        reason = reason or head.handling.recipient or ""  # whose broker may yet say that it is not there
        self._open.append(_Open(receipt, cost(len(incoming.body)), head.last, reason))
        self._is_taking &= code == Code.OK
        receipt.release(now, code)
        if self._open:
            self._connection.hold_ack(now)

    def end_stream(self, has_left: bool = False) -> None:
        """The publisher will resend nothing that we have taken. After a refusal, it may go on elsewhere."""
        self._exchange.advertisements.withdraw_implicit(self._member, self._topic)
        if self._is_taking:
            self._exchange.cursors.forget(self._stream)
            # In a ring a channel also ends when its stream goes on at the topic's next owner.
            if has_left and self._exchange.journal:
                self._exchange.journal.end_stream(self._topic, self._stream)

    def _take(self, batch: Batch, receipt: Receipt, now: float) -> Answer:
        exchange, head = self._exchange, batch.head
        if exchange.obstacle_to_batch(self._topic, len(batch.body)):
            return Code.UNAVAILABLE, ""
        position = exchange.cursors.of(head.stream, now)
        # In a routed network, what was written before a crash may still have to reach the other brokers.
        if exchange.journal and exchange.journal.tracks_all:
            position.reached = max(position.reached, exchange.journal.reached(self._topic, head.stream))
        self._stream = head.stream
        if head.last <= position.reached:
            if exchange.journal:
                exchange.journal.commits.hold_until_kept(receipt, self._topic)
            if exchange.advertisements.lets_through(self._member, self._topic, now):
                exchange.federation.repeat(self._topic, batch, receipt, now)
            return DONE
        if objection := exchange.federation.objection_to_batch(self._topic, head.handling.recipient):
            return objection
        if (answer := exchange.use(self._topic, self._member.quota)) != DONE:
            return answer
        position.reached = head.last
        topic = exchange.topics[self._topic]
        if advertisement := exchange.advertisements.lets_through(self._member, self._topic, now):
            exchange.publish(topic, batch, now, advertisement.filters, receipt)
        else:
            topic.suppressed += head.messages
            exchange.note("dropped", self._topic, batch, why="a stronger publisher owns the topic")
        return DONE

    def _confirm(self, now: float) -> None:
        told, credit = self._confirmed, 0
        while self._open and not self._open[0].receipt.holds:
            receipt, batch_cost, last, reason = self._open.popleft()
            credit += batch_cost
            if receipt.code == Code.OK:
                self._confirmed = last
            elif receipt.code == Code.UNAVAILABLE and not self._has_refused:
                obstacle = self._exchange.obstacle_to_batch(self._topic, batch_cost)
                self._refuse(receipt.code, obstacle or PASSING_OBSTACLE)
            elif not self._has_refused:
                self._refuse(receipt.code, reason)
        if self._confirmed > told and not self._has_refused:
            self._connection.confirm(self._channel, self._confirmed)
        self._connection.inbound.release(self._channel, credit, now)

    def _refuse(self, code: int, text: str) -> None:
        self._is_taking, self._has_refused = False, True
        outcome = Outcome(self._confirmed, code, text.encode()[:MAX_REASON])
        self._connection.outbound.notify(Kind.MESSAGE, self._channel, OUTCOME.encode(outcome))
