"""One link of the network: its channels in both directions, and the receipts for what crosses it."""

from collections import Counter, deque
from functools import lru_cache
from typing import Final, NamedTuple

from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.tree.hop import Control, Hop
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, Record, RecordQueue, Source, cost
from pubsub_udp.transport.send_channel import SendChannel
from pubsub_udp.transport.side_channel import SideChannel
from pubsub_udp.wire.control import CREATION, Creation
from pubsub_udp.wire.header import MIN_NICE, Kind
from pubsub_udp.wire.peering import (
    CODECS,
    LINKS,
    MAX_CHANNEL_RECEIPTS,
    RECEIPT,
    Answer,
    Call,
    ChannelReceipt,
    Incarnation,
    Links,
    Query,
)

LANES_ALWAYS_KEPT: Final = 64
REMEMBERED_PEERS: Final = 1000  # that have no link, and whose counts are kept
_KINDS: Final = {codec.value_type: kind for kind, codec in CODECS.items()}


def _open(connection: Connection, source: Source, name: str, nice: int) -> SendChannel:
    return connection.outbound.open_channel(source, CREATION.encode(Creation(name)), nice)


def record_of(value: Control | Call | Query | Answer | Incarnation, born: float) -> Record:
    kind = _KINDS[type(value)]
    if isinstance(value, Links):
        hashable = value._replace(links=tuple(value.links), dead=tuple(value.dead))
        return Record(kind, _encode_links(hashable), born)
    return Record(kind, CODECS[kind].encode(value), born)


@lru_cache(maxsize=1)
def _encode_links(state: Links) -> bytes:
    """It lists every link and goes over every link, so one encoding for each would take quadratic time."""
    return LINKS.encode(state)


class _Receipts:
    """Gathers them for as long as the link cannot send."""

    def __init__(self, connection: Connection) -> None:
        self._due: deque[ChannelReceipt] = deque()
        self._outbound = connection.outbound
        self._channel = _open(connection, self, "$receipts", MIN_NICE)

    def add(self, channel: int, code: int) -> None:
        if self._due and (last := self._due[-1]).channel == channel and last.code == code:
            self._due[-1] = last._replace(records=last.records + 1)
        else:
            self._due.append(ChannelReceipt(channel, 1, code))
        self._outbound.wake(self._channel)

    def take(self, now: float) -> Record | None:
        taken = [self._due.popleft() for _ in range(min(len(self._due), MAX_CHANNEL_RECEIPTS))]
        return Record(Kind.RECEIPT, RECEIPT.encode(taken), now) if taken else None

    def delivered(self, record: Record, now: float) -> None:
        pass


class _Lane(RecordQueue):
    """One topic's way out."""

    def __init__(self, connection: Connection, topic: str, nice: int) -> None:
        super().__init__()
        self.receipts: deque[Receipt] = deque()
        self.used = True
        self.channel = _open(connection, self, topic, nice)


class _Open(NamedTuple):
    receipt: Receipt
    cost: int


class _Entrance:
    """One topic's way in. Credit returns with the receipt, which bounds what a broker holds for others."""

    def __init__(self, topic: str, channel: int, connection: Connection, receipts: _Receipts) -> None:
        self.topic = topic
        self.open: deque[_Open] = deque()
        self._channel = channel
        self._inbound = connection.inbound
        self._receipts = receipts

    def confirm(self, now: float) -> None:
        while self.open and not self.open[0].receipt.holds:
            receipt, amount = self.open.popleft()
            self._receipts.add(self._channel, receipt.code)
            self._inbound.release(self._channel, amount, now)

    def abandon(self, now: float) -> None:
        self._inbound.release(self._channel, sum(each.cost for each in self.open), now)
        self.open.clear()


class Neighbour:
    def __init__(self, link: Link, sent: Counter[str]) -> None:
        """`sent` counts, for all links to this broker, the messages and each type of control record."""
        self.connection = connection = link.connection
        self.hop = Hop(connection.id, link.broker, link.name, self.send)
        self.sent = sent
        self.calls = SideChannel(connection, "$calls", MIN_NICE)
        self.answers = SideChannel(connection, "$history", 0)
        self._receipts = _Receipts(connection)
        self._lanes: dict[tuple[str, int], _Lane] = {}
        self._lane_on: dict[int, _Lane] = {}  # by channel
        self._entrances: dict[int, _Entrance] = {}

    def send(self, control: Control | Query | Incarnation, born: float | None = None) -> None:
        record = record_of(control, self.connection.last_heard if born is None else born)
        self.sent[Kind(record.kind).name.lower()] += 1
        self.connection.send_control(record.kind, record.body, record.born)

    def forward(self, topic: str, nice: int, record: Record, receipt: Receipt) -> None:
        lane = self._lanes.get((topic, nice))
        if lane is None:
            lane = self._lanes[topic, nice] = _Lane(self.connection, topic, nice)
            self._lane_on[lane.channel.number] = lane
        receipt.hold()
        lane.receipts.append(receipt)
        lane.used = True
        lane.put(record)
        self.connection.outbound.wake(lane.channel)

    def on_receipt(self, taken: list[ChannelReceipt], now: float) -> None:
        for channel, records, code in taken:
            if lane := self._lane_on.get(channel):
                for _ in range(min(records, len(lane.receipts))):
                    lane.receipts.popleft().release(now, code)

    def on_channel(self, incoming: Incoming) -> None:
        channel = incoming.channel
        if incoming.kind == Kind.END:
            self._entrances.pop(channel, None)
        elif channel not in self._entrances:
            topic = CREATION.decode(incoming.body).name
            self._entrances[channel] = _Entrance(topic, channel, self.connection, self._receipts)

    def admit(self, incoming: Incoming) -> tuple[str, Receipt] | None:
        """The record's topic, and its receipt."""
        entrance = self._entrances.get(incoming.channel)
        if entrance is None:
            return None
        receipt = Receipt(entrance.confirm)
        entrance.open.append(_Open(receipt, _credit_of(incoming)))
        return entrance.topic, receipt

    def discard(self, incoming: Incoming, now: float) -> None:
        self.connection.inbound.release(incoming.channel, _credit_of(incoming), now)

    def abandon_epoch(self, now: float) -> None:
        """Nothing that is under way will be confirmed. Its origin sends it again."""
        for key in list(self._lanes):
            self._close_lane(key, now)
        for entrance in self._entrances.values():
            entrance.abandon(now)

    def retire_idle_lanes(self, now: float) -> None:
        for key, lane in list(self._lanes.items()) if len(self._lanes) > LANES_ALWAYS_KEPT else ():
            if not lane.receipts and not lane.used:
                self._close_lane(key, now)
            lane.used = False

    def _close_lane(self, key: tuple[str, int], now: float) -> None:
        lane = self._lanes.pop(key)
        del self._lane_on[lane.channel.number]
        self.connection.outbound.end_channel(lane.channel, now)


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
    """The transport returns that of other records by itself."""
    return cost(len(incoming.body)) if incoming.kind == Kind.PUBLICATION else 0
