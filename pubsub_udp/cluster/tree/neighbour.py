"""One link of the network, with a channel for each topic in each direction.

The receiver answers each channel's records in order, with one receipt each, once everything beyond it has
them. Credit returns only with the receipt, which bounds what a broker holds for others.

The capability LEAN_LINKS spares a small message most of what that costs. An envelope is left out while it
stays the same. And on a long or metered path, the receiver confirms in its ACKs how many of a channel's
records it has accepted, as it does for a publisher. Such a confirmation only runs ahead of the RECEIPTs,
which still count every record, but are sent rarely.
"""

from collections import Counter, deque
from functools import lru_cache, partial
from typing import Final, NamedTuple

from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.tree.hop import Control, Hop
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, Record, RecordQueue, Source, cost
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.transport.side_channel import SideChannel
from pubsub_udp.wire.control import CREATION, Code, Creation
from pubsub_udp.wire.envelope import Envelope, is_bare_batch, unwrap, wrap
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import MIN_NICE, Kind
from pubsub_udp.wire.peering import (
    CODECS,
    LINKS,
    MAX_CHANNEL_RECEIPTS,
    RECEIPT,
    Answer,
    Call,
    ChannelReceipt,
    Identity,
    Incarnation,
    Links,
    Query,
)

CHANNELS_ALWAYS_KEPT: Final = 64
REMEMBERED_PEERS: Final = 1000  # The counts of so many peers without a link are kept.
# A lean channel has an envelope and a RECEIPT once in so many records, from which a capture that starts late
# learns that the link is between brokers.
RECORDS_PER_REPEAT: Final = 100
_KINDS: Final = {codec.value_type: kind for kind, codec in CODECS.items()}


def _open(connection: Connection, source: Source, name: str, nice: int) -> SendChannel:
    return connection.outbound.open_channel(source, CREATION.encode(Creation(name)), nice)


def record_of(value: Control | Call | Query | Answer | Incarnation | Identity, born: float) -> Record:
    kind = _KINDS[type(value)]
    if isinstance(value, Links):
        hashable = value._replace(links=tuple(value.links), dead=tuple(value.dead))
        return Record(kind, _encode_links(hashable), born)
    return Record(kind, CODECS[kind].encode(value), born)


@lru_cache(maxsize=1)
def _encode_links(state: Links) -> bytes:
    """Encode it once for all links, since it also lists them all and would take quadratic time."""
    return LINKS.encode(state)


def _send(
    connection: Connection,
    sent: Counter[str],
    control: Control | Query | Incarnation | Identity,
    born: float | None = None,
) -> None:
    record = record_of(control, connection.last_heard if born is None else born)
    sent[Kind(record.kind).name.lower()] += 1
    connection.send_control(record.kind, record.body, record.born)


class _Receipts:
    """Gathers the receipts that are due, for as long as the link cannot send."""

    def __init__(self, connection: Connection) -> None:
        self.refusals = 0  # This counts the refused records of which the peer may not know yet.
        self._due: deque[ChannelReceipt] = deque()
        self._outbound = connection.outbound
        self._channel = _open(connection, self, "$receipts", MIN_NICE)

    def add(self, channel: int, records: int, code: int) -> None:
        self.refusals += records if code != Code.OK else 0
        if self._due and (last := self._due[-1]).channel == channel and last.code == code:
            self._due[-1] = last._replace(records=last.records + records)
        else:
            self._due.append(ChannelReceipt(channel, records, code))
        self._outbound.wake(self._channel)

    def take(self, now: float) -> Record | None:
        taken = [self._due.popleft() for _ in range(min(len(self._due), MAX_CHANNEL_RECEIPTS))]
        return Record(Kind.RECEIPT, RECEIPT.encode(taken), now) if taken else None

    def delivered(self, record: Record, now: float) -> None:
        if self.refusals:
            self.refusals -= sum(each.records for each in RECEIPT.decode(record.body) if each.code != Code.OK)


class _OutgoingChannel(RecordQueue):
    def __init__(self, connection: Connection, topic: str, nice: int) -> None:
        super().__init__()
        self.receipts: deque[Receipt] = deque()
        self.used = True
        self.channel = _open(connection, self, topic, nice)
        self._answered = 0  # This counts the records whose receipts are released.
        self._reported = 0  # This counts those of them that a RECEIPT has covered.
        self._envelope: Envelope | None = None
        self._implied = 0  # So many records have gone without the envelope since it was last sent.

    def enveloped(self, body: bytes, envelope: Envelope, may_be_bare: bool) -> bytes:
        """Return the body of the channel's next record."""
        is_known = envelope == self._envelope and self._implied < RECORDS_PER_REPEAT - 1
        if may_be_bare and is_known and is_bare_batch(body):
            self._implied += 1
            return body
        self._envelope, self._implied = envelope, 0
        return wrap(body, envelope)

    def on_receipt(self, records: int, code: int, now: float) -> None:
        self._reported = min(self._reported + records, self._answered + len(self.receipts))
        self.answer_up_to(self._reported, code, now)

    def answer_up_to(self, count: int, code: int, now: float) -> None:
        for _ in range(min(count - self._answered, len(self.receipts))):
            self._answered += 1
            self.receipts.popleft().release(now, code)


class _Open(NamedTuple):
    receipt: Receipt
    cost: int


class _IncomingChannel:
    def __init__(self, topic: str, channel: int, connection: Connection, receipts: _Receipts) -> None:
        self.topic = topic
        self.envelope: Envelope | None = None  # the last one that came
        self.open: deque[_Open] = deque()
        self._channel = channel
        self._connection = connection
        self._inbound = connection.inbound
        self._receipts = receipts
        self._is_lean = connection.parameters.is_lean
        self._answered = 0
        self._reported = 0  # This counts the answered records that a RECEIPT covers.

    def confirm(self, now: float) -> None:
        while self.open and not self.open[0].receipt.holds:
            receipt, amount = self.open.popleft()
            self._answer(receipt.code)
            self._inbound.release(self._channel, amount, now)

    def _answer(self, code: int) -> None:
        unreported = self._answered - self._reported
        self._answered += 1
        # A confirmation accepts all earlier records too, so it must not overtake a refusal.
        may_confirm = self._is_lean and code == Code.OK and not self._receipts.refusals
        if may_confirm and unreported < RECORDS_PER_REPEAT - 1 and self._connection.saves_datagrams:
            self._connection.confirm(self._channel, self._answered)
            return
        if unreported:
            self._receipts.add(self._channel, unreported, Code.OK)
        self._receipts.add(self._channel, 1, code)
        self._reported = self._answered

    def abandon(self, now: float) -> None:
        self._inbound.release(self._channel, sum(each.cost for each in self.open), now)
        self.open.clear()


class Neighbour:
    def __init__(self, link: Link, sent: Counter[str]) -> None:
        """`sent` counts, for all links to this broker, the messages and each type of control record."""
        self.connection = connection = link.connection
        # With a method of this object the hop would form a cycle, which would keep an ended link in memory.
        self.hop = Hop(connection.id, link.broker, link.name, partial(_send, connection, sent))
        self.sent = sent
        self.knows_backlogs = bool(connection.parameters.capabilities & Capability.BACKLOGS)
        self.calls = SideChannel(connection, "$calls", MIN_NICE)
        self.answers = SideChannel(connection, "$history", 0)
        self._receipts = _Receipts(connection)
        self._outgoing: dict[tuple[str, int], _OutgoingChannel] = {}
        self._outgoing_by_number: dict[int, _OutgoingChannel] = {}  # by channel
        self._incoming: dict[int, _IncomingChannel] = {}
        self._is_lean = connection.parameters.is_lean
        if self._is_lean:
            link.on_confirmation = self._on_confirmation

    def send(self, control: Control | Query | Incarnation | Identity, born: float | None = None) -> None:
        _send(self.connection, self.sent, control, born)

    def forward(self, topic: str, nice: int, record: Record, envelope: Envelope, receipt: Receipt) -> None:
        """Add the envelope to a batch or a gap, and send it. The receipt is held until the peer answers."""
        outgoing = self._outgoing.get((topic, nice))
        if outgoing is None:
            outgoing = self._outgoing[topic, nice] = _OutgoingChannel(self.connection, topic, nice)
            self._outgoing_by_number[outgoing.channel.number] = outgoing
        receipt.hold()
        outgoing.receipts.append(receipt)
        outgoing.used = True
        body = outgoing.enveloped(record.body, envelope, self._is_lean and record.kind == Kind.PUBLICATION)
        outgoing.put(Record(record.kind, body, record.born))
        self.connection.send_soon(outgoing.channel, len(body))

    def on_receipt(self, taken: list[ChannelReceipt], now: float) -> None:
        for channel, records, code in taken:
            if outgoing := self._outgoing_by_number.get(channel):
                outgoing.on_receipt(records, code, now)

    def _on_confirmation(self, channel: int, count: int, now: float) -> None:
        if outgoing := self._outgoing_by_number.get(channel):
            outgoing.answer_up_to(count, Code.OK, now)

    def on_channel(self, incoming: Incoming) -> None:
        channel = incoming.channel
        if incoming.kind == Kind.END:
            self._incoming.pop(channel, None)
        elif channel not in self._incoming:
            topic = CREATION.decode(incoming.body).name
            self._incoming[channel] = _IncomingChannel(topic, channel, self.connection, self._receipts)

    def unwrap(self, incoming: Incoming) -> tuple[bytes, Envelope]:
        """Return the batch or the gap in a record, and its envelope, which may be implied."""
        inbound = self._incoming.get(incoming.channel)
        if self._is_lean and incoming.kind == Kind.PUBLICATION and is_bare_batch(incoming.body):
            if inbound is None or inbound.envelope is None:
                raise MalformedPacket("a batch has no envelope, and its channel has had none")
            return incoming.body, inbound.envelope
        body, envelope = unwrap(incoming.body)
        if inbound:
            inbound.envelope = envelope
        return body, envelope

    def await_receipt(self, receipt: Receipt, now: float) -> None:
        """Let the ACK of a record that has just come wait a moment, so that it can confirm the record."""
        if self._is_lean and receipt.holds:
            self.connection.hold_ack(now)

    def admit(self, incoming: Incoming) -> tuple[str, Receipt] | None:
        """Return the record's topic and a new receipt for it, or None if its channel has no name."""
        inbound = self._incoming.get(incoming.channel)
        if inbound is None:
            return None
        receipt = Receipt(inbound.confirm)
        inbound.open.append(_Open(receipt, _credit_of(incoming)))
        return inbound.topic, receipt

    def discard(self, incoming: Incoming, now: float) -> None:
        self.connection.inbound.release(incoming.channel, _credit_of(incoming), now)

    def abandon_epoch(self, now: float) -> None:
        """Confirm nothing that is under way, since its origin sends it again."""
        for key in list(self._outgoing):
            self._close_outgoing(key, now)
        for inbound in self._incoming.values():
            inbound.abandon(now)

    def retire_idle_channels(self, now: float) -> None:
        for key, outgoing in (
            list(self._outgoing.items()) if len(self._outgoing) > CHANNELS_ALWAYS_KEPT else ()
        ):
            if not outgoing.receipts and not outgoing.used:
                self._close_outgoing(key, now)
            outgoing.used = False

    def _close_outgoing(self, key: tuple[str, int], now: float) -> None:
        outgoing = self._outgoing.pop(key)
        del self._outgoing_by_number[outgoing.channel.number]
        self.connection.outbound.end_channel(outgoing.channel, now)


class Neighbours:
    def __init__(self) -> None:
        self.by_link: dict[int, Neighbour] = {}
        self.sent: dict[str, Counter[str]] = {}  # by peer

    def at(self, hop: Hop) -> Neighbour:
        return self.by_link[hop.link]

    def add(self, link: Link) -> Neighbour:
        self.sent[link.name] = self.sent.pop(link.name, Counter())
        neighbour = self.by_link[link.connection.id] = Neighbour(link, self.sent[link.name])
        if len(self.sent) > len(self.by_link) + REMEMBERED_PEERS:
            linked = {each.hop.name for each in self.by_link.values()}
            del self.sent[next(name for name in self.sent if name not in linked)]
        return neighbour


def _credit_of(incoming: Incoming) -> int:
    """Return the credit that we have to give back. The transport does so itself for other records."""
    return cost(len(incoming.body)) if incoming.kind == Kind.PUBLICATION else 0
