"""A publisher's channel at the broker: takes each batch once, confirms it, and returns its credit."""

from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.member import Member
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.batch import BatchHead, decode_batch_head
from pubsub_udp.wire.control import Code, Outcome, encode_outcome
from pubsub_udp.wire.header import Kind

MAX_REASON: Final = 400  # bytes; a notice has to fit the smallest datagram


class Inlet:
    def __init__(
        self, topic: str, member: Member, channel: int, connection: Connection, exchange: Exchange
    ) -> None:
        self._topic = topic
        self._member = member
        self._channel = channel
        self._connection = connection
        self._exchange = exchange
        self._stream = 0
        self._taken = 0
        self._confirmed = 0
        self._held_credit = 0
        self._held_by: dict[Subscription, None] = {}
        self._refused = False
        try:
            check_topic(topic)
        except InvalidArgument as error:
            self._refuse(Code.INVALID, str(error))

    def receive(self, incoming: Incoming, now: float) -> None:
        self._held_credit += cost(len(incoming.body))
        try:
            if not self._refused and self._exchange.accepting:
                self._take(incoming, now)
        except MalformedPacket as error:
            # Confirmations are cumulative, so going on would confirm the bad batch too.
            self._refuse(Code.INVALID, str(error))
            raise
        finally:
            self._let_go_on(now)

    def end_stream(self) -> None:
        """The publisher will resend nothing that we have taken. After a refusal, it may go on elsewhere."""
        self._exchange.advertisements.withdraw_implicit(self._member, self._topic)
        if not self._refused:
            self._exchange.cursors.forget(self._stream)

    def _take(self, incoming: Incoming, now: float) -> None:
        head = decode_batch_head(incoming.body)
        if head.publisher != self._member.name:
            raise MalformedPacket("a batch bears another client's name")
        position = self._exchange.cursors.of(head.stream, now)
        self._stream = head.stream
        if head.last > position.reached:
            if (code := self._objection(head)) != Code.OK:
                self._taken = position.reached
                self._refuse(code, head.handling.recipient or "" if code == Code.NO_SUCH_CLIENT else "")
                return
            position.reached = head.last
            self._publish(Batch(head, incoming.body, incoming.born, now, self._member.nice), now)
        self._taken = head.last

    def _objection(self, head: BatchHead) -> Code:
        recipient = head.handling.recipient
        if recipient is None or self._exchange.is_subscribed(recipient, self._topic):
            return self._exchange.use(self._topic)
        return Code.NO_SUCH_CLIENT

    def _publish(self, batch: Batch, now: float) -> None:
        exchange = self._exchange
        topic = exchange.topics[self._topic]
        if not exchange.advertisements.lets_through(self._member, self._topic, now):
            topic.suppressed += batch.head.messages
            return
        for subscription in exchange.publish(topic, batch, now):
            if subscription.holds_back(now):
                self._held_by[subscription] = None

    def _refuse(self, code: Code, text: str) -> None:
        self._refused = True
        self._tell(code, text)

    def _tell(self, code: Code, text: str = "") -> None:
        outcome = Outcome(self._taken, code, text.encode()[:MAX_REASON])
        self._connection.outbound.notify(Kind.MESSAGE, self._channel, encode_outcome(outcome))

    def _let_go_on(self, now: float) -> None:
        """A slow subscriber delays the confirmation too, or ever new publishers would never feel it."""
        while self._held_by and not self._refused:
            subscription = next(iter(self._held_by))
            if subscription.holds_back(now):
                subscription.call_when_relieved(self._let_go_on, now)
                return
            del self._held_by[subscription]
        if self._taken > self._confirmed and not self._refused:
            self._confirmed = self._taken
            self._tell(Code.OK)
        amount, self._held_credit = self._held_credit, 0
        self._connection.inbound.release(self._channel, amount, now)
