"""A publisher's channel for one topic: passes each batch to the core, confirms it, and returns its credit.

Confirmations are cumulative, so batches are confirmed in order and nothing is taken after a refusal. Credit
returns only with the confirmation, which is how a slow disk or a slow subscriber holds the publisher back.
"""

from collections import deque
from typing import Final

from pubsub_udp.broker.availability import BRIEF_OUTAGE
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.session import Session
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.batch import BatchHead, decode_batch_head, stream_id
from pubsub_udp.wire.control import OUTCOME, Code, Creation, Outcome
from pubsub_udp.wire.header import Kind

MAX_REASON: Final = 400  # A reason has at most so many bytes, because it has to fit the smallest datagram.


class _Unconfirmed:
    __slots__ = ("cost", "last", "reason", "receipt")

    def __init__(self, receipt: Receipt, cost: int, last: int, reason: str) -> None:
        self.receipt, self.cost, self.last = receipt, cost, last
        self.reason = reason  # The client is told this if the batch is refused.


class PublishChannel:
    def __init__(
        self,
        core: BrokerCore,
        session: Session,
        creation: Creation,
        number: int,
        connection: Connection,
        other_channels: int,
    ) -> None:
        self._topic = topic = creation.name
        self._salt, self._is_spooled = creation.request, creation.spooled
        self._publisher = ""  # Its name is checked, with `_stream`, at the first batch.
        self._context, self._publishing = core.context, core.publishing
        self._session = session
        self._number = number
        self._connection = connection
        self._stream = 0
        self._confirmed = 0
        self._unconfirmed: deque[_Unconfirmed] = deque()
        self._is_taking = True
        self._has_refused = False
        refusal = core.publishing.refusal(session, topic)
        if refusal := refusal or core.context.limits.refusal("max_client_topics", other_channels + 1):
            self._refuse(*refusal)

    def receive(self, incoming: Incoming, now: float) -> None:
        if not self._is_taking or not self._context.is_accepting:
            self._connection.inbound.release(self._number, cost(len(incoming.body)), now)
            return
        receipt, session = Receipt(self._confirm), self._session
        try:
            head = decode_batch_head(incoming.body)
            if head.stream != self._stream or head.publisher != self._publisher:
                self._begin_stream(head, now)
        except MalformedPacket as error:
            self._is_taking = False
            self._unconfirmed.append(_Unconfirmed(receipt, cost(len(incoming.body)), 0, str(error)))
            receipt.release(now, Code.INVALID)
            raise
        batch = Batch(head, incoming.body, incoming.born, now, session.nice)
        code, reason = self._publishing.publish(session, self._topic, batch, receipt, now)
        reason = reason or head.handling.recipient or ""  # Its broker may yet say that it is not there.
        self._unconfirmed.append(_Unconfirmed(receipt, cost(len(incoming.body)), head.last, reason))
        self._is_taking &= code == Code.OK
        receipt.release(now, code)
        if self._unconfirmed:
            self._connection.hold_ack(now)

    def _begin_stream(self, head: BatchHead, now: float) -> None:
        """Check that the client may use the batch's name and stream, or raise `MalformedPacket`."""
        session, name = self._session, head.publisher
        if name != session.name and not (self._is_spooled and self._publishing.may_publish_as(session, name)):
            raise MalformedPacket("a batch bears another client's name")
        # With any other id, it could silence another's stream.
        if session.key and head.stream != stream_id(self._salt, name.encode(), self._topic):
            raise MalformedPacket("a batch's stream id is not derived from its publisher and topic")
        self._stream, self._publisher = head.stream, name
        if self._is_spooled:
            self._publishing.spooled.note(self._topic, name, head.stream, now)

    def end_stream(self, has_left: bool) -> None:
        """Tell the core that the channel has ended. A stream that was refused or is spooled may go on."""
        stream = self._stream if self._is_taking and not self._is_spooled else None
        self._publishing.end_stream(self._session, self._topic, stream, has_left)

    def _confirm(self, now: float) -> None:
        told, credit = self._confirmed, 0
        while self._unconfirmed and not self._unconfirmed[0].receipt.holds:
            batch = self._unconfirmed.popleft()
            credit += batch.cost
            if (code := batch.receipt.code) == Code.OK:
                self._confirmed = batch.last
            elif not self._has_refused:
                if code == Code.UNAVAILABLE:
                    batch.reason = (
                        self._publishing.unavailable_reason(self._topic, batch.cost) or BRIEF_OUTAGE
                    )
                self._refuse(code, batch.reason)
        if self._confirmed > told and not self._has_refused:
            self._connection.confirm(self._number, self._confirmed)
        self._connection.inbound.release(self._number, credit, now)

    def _refuse(self, code: int, text: str) -> None:
        self._is_taking, self._has_refused = False, True
        outcome = Outcome(self._confirmed, code, text.encode()[:MAX_REASON])
        self._connection.outbound.notify(Kind.MESSAGE, self._number, OUTCOME.encode(outcome))
