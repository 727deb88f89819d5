"""A publisher's channel at the broker: takes each batch once, confirms it, and returns its credit."""

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.control import Code, Outcome, encode_outcome
from pubsub_udp.wire.header import Kind


class Inlet:
    def __init__(
        self, topic: str, client: str, channel: int, connection: Connection, exchange: Exchange
    ) -> None:
        self._topic = topic
        self._client = client
        self._channel = channel
        self._connection = connection
        self._exchange = exchange
        self._stream = 0
        self._confirmed = 0
        self._held_credit = 0
        self._refused = False
        try:
            check_topic(topic)
        except InvalidArgument as error:
            self._refuse(Code.INVALID, str(error))

    def receive(self, incoming: Incoming, now: float) -> None:
        self._held_credit += cost(len(incoming.body))
        try:
            if not self._refused and self._exchange.accepting:
                self._publish(incoming, now)
        except MalformedPacket as error:
            # Confirmations are cumulative, so going on would confirm the bad batch too.
            self._refuse(Code.INVALID, str(error))
            raise
        finally:
            self._return_credit(now)

    def end_stream(self) -> None:
        """The publisher will resend nothing."""
        self._exchange.cursors.forget(self._stream)

    def _publish(self, incoming: Incoming, now: float) -> None:
        head = decode_batch_head(incoming.body)
        if head.publisher != self._client:
            raise MalformedPacket("a batch bears another client's name")
        exchange = self._exchange
        position = exchange.cursors.of(head.stream, now)
        self._stream = head.stream
        if head.last > position.reached:
            if (code := exchange.use(self._topic)) != Code.OK:
                self._confirmed = position.reached
                self._refuse(code)
                return
            position.reached = head.last
            exchange.publish(
                exchange.topics[self._topic], Batch(head, incoming.body, incoming.born, now), now
            )
        self._confirmed = head.last
        self._connection.outbound.notify(Kind.MESSAGE, self._channel, encode_outcome(Outcome(head.last)))

    def _refuse(self, code: Code, text: str = "") -> None:
        self._refused = True
        # A notice has to fit the smallest datagram.
        outcome = Outcome(self._confirmed, code, text.encode()[:400].decode(errors="ignore"))
        self._connection.outbound.notify(Kind.MESSAGE, self._channel, encode_outcome(outcome))

    def _return_credit(self, now: float) -> None:
        topic = None if self._refused else self._exchange.topics.get(self._topic)
        for subscription in self._exchange.subscriptions_of(topic) if topic else ():
            if subscription.holds_back(now):
                subscription.call_when_relieved(self._return_credit, now)
                return
        amount, self._held_credit = self._held_credit, 0
        self._connection.inbound.release(self._channel, amount, now)
