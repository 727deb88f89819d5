"""The classic dialect at the broker's edge: turns its requests into calls on the exchange."""

from collections import OrderedDict, deque
from functools import partial
from random import Random
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.frontends.classic.peer import ClassicCounts, ClassicPeer
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_classic_topic
from pubsub_udp.transport.node import NEVER, Address, Log, Path, Transmit, format_address
from pubsub_udp.wire import classic
from pubsub_udp.wire.batch import Contents
from pubsub_udp.wire.classic import ClassicPacket, classic_ack, decode_classic, encode_classic
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.header import MAX_DATAGRAM, Kind

# The Java clients lose a wake-up, and hang, if the MESSAGE follows the ACK at once.
ANSWER_DELAY: Final = 0.02
NOT_IN_A_RING: Final = b"This broker is in a ring, and a classic client cannot be redirected."
MAX_PEERS: Final = 10_000
MAX_BOUND_TOPICS: Final = 10_000  # for each peer
_REQUESTS: Final = (Kind.CREATION, Kind.PUBLICATION, Kind.SUBSCRIPTION, Kind.UNSUBSCRIPTION)


class ClassicAdapter:
    def __init__(self, exchange: Exchange, random: Random, log: Log) -> None:
        self.counts = ClassicCounts()
        self.peers: OrderedDict[Address, ClassicPeer] = OrderedDict()  # least recently heard first
        self._exchange = exchange
        self._random = random
        self._log = log
        self._acks: list[Transmit] = []
        self._unscheduled: list[tuple[ClassicPeer, Transmit]] = []
        self._answers: deque[tuple[float, Transmit]] = deque()
        self._busy: dict[ClassicPeer, None] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._answers or self._busy)

    def receive(self, data: bytes, path: Path, now: float) -> None:
        packet = decode_classic(data)
        if packet.kind == Kind.ACK:
            if peer := self.peers.get(path.remote):
                self.peers.move_to_end(path.remote)
                peer.on_ack(packet, now)
            return
        journal = self._exchange.journal
        if not self._exchange.accepting or (journal and journal.opener.reading):
            return
        if packet.kind == Kind.PUBLICATION and self._exchange.federation.objection_to_batch("", None):
            return  # without an ACK it comes again
        self._acks.append(Transmit.single(classic_ack(data), path))
        if packet.kind not in _REQUESTS:
            return
        peer = self._peer_at(path)
        peer.padded = len(data) == MAX_DATAGRAM
        if obstacle := self._obstacle_to(packet, peer):
            refusal = packet._replace(kind=Kind.MESSAGE, text=f"Not now: {obstacle}.".encode())
            self._unscheduled.append((peer, Transmit.single(encode_classic(refusal, peer.padded), path)))
            return
        if not packet.sequence or packet != peer.last_request:
            peer.last_answer = self._carry_out(packet, peer, now)
            peer.last_request = packet
        answer = encode_classic(packet._replace(kind=Kind.MESSAGE, text=peer.last_answer), peer.padded)
        entry = peer, Transmit.single(answer, path)
        tell = partial(
            self._exchange.when_kept, lambda code, _: self._unscheduled.extend([entry] * (code == Code.OK))
        )
        if packet.kind == Kind.PUBLICATION:
            tell(now)
        else:
            self._exchange.federation.when_settled(tell, now)

    def poll(self, now: float) -> list[Transmit]:
        transmits, self._acks = self._acks, []
        while self._unscheduled:  # the delay counts from now, when the ACK leaves
            peer, answer = self._unscheduled.pop(0)
            self._answers.append((now + ANSWER_DELAY, answer))
            if peer.last_answer == classic.SUBSCRIBED:
                peer.quiet_until = now + ANSWER_DELAY
        while self._answers and self._answers[0][0] <= now:
            transmits.append(self._answers.popleft()[1])
        for peer in list(self._busy):
            if peer.is_silent(now):
                self._log.info(
                    "classic subscriber %s is silent, and forgotten", format_address(peer.path.remote)
                )
                self._forget(peer)
            elif datagram := peer.next_datagram(now):
                transmits.append(Transmit.single(datagram, peer.path))
            elif peer.deadline() == NEVER:
                del self._busy[peer]
        return transmits

    def deadline(self) -> float:
        answer_at = self._answers[0][0] if self._answers else NEVER
        return min([answer_at, *(peer.deadline() for peer in self._busy)])

    def evict(self, address: str) -> bool:
        found = [peer for remote, peer in self.peers.items() if format_address(remote) == address]
        for peer in found:
            self._forget(peer)
        return bool(found)

    def _obstacle_to(self, packet: ClassicPacket, peer: ClassicPeer) -> str | None:
        journal = self._exchange.journal
        if journal is None or self._exchange.settings.routing == "ring":
            return None
        if packet.kind == Kind.PUBLICATION:
            return journal.shortage(peer.bound_topics.get(packet.topic, ""), MAX_DATAGRAM)
        is_new_topic = packet.text.decode(errors="replace") not in self._exchange.topics
        return self._exchange.obstacle_to_bookkeeping(None) if is_new_topic or journal.disk.problem else None

    def _peer_at(self, path: Path) -> ClassicPeer:
        if path.remote not in self.peers:
            if len(self.peers) >= MAX_PEERS:
                idle = (peer for peer in self.peers.values() if not peer.subscribed)
                self._forget(next(idle, next(iter(self.peers.values()))))
            self.peers[path.remote] = ClassicPeer(path, self.counts, self._busy, self._exchange.federation)
        self.peers.move_to_end(path.remote)
        peer = self.peers[path.remote]
        peer.path = path
        return peer

    def _forget(self, peer: ClassicPeer) -> None:
        for name in list(peer.subscribed):
            self._exchange.remove_tap(name, peer)
            peer.unsubscribe(name)
        del self.peers[peer.path.remote]
        self._busy.pop(peer, None)

    def _carry_out(self, packet: ClassicPacket, peer: ClassicPeer, now: float) -> bytes:
        if self._exchange.settings.routing == "ring":
            return NOT_IN_A_RING
        if packet.kind == Kind.PUBLICATION:
            return self._publish(packet, peer, now)
        try:
            name = packet.text.decode()
            check_classic_topic(name)
        except (UnicodeDecodeError, InvalidArgument):
            name = ""
        if packet.kind == Kind.CREATION:
            return self._create(name, packet.topic, peer)
        topic = self._exchange.topics.get(name)
        if topic and packet.kind == Kind.SUBSCRIPTION:
            peer.subscribe(name, packet.topic)
            self._exchange.add_tap(name, peer)
            return classic.SUBSCRIBED
        if topic and name in peer.subscribed:
            peer.unsubscribe(name)
            self._exchange.remove_tap(name, peer)
            return classic.UNSUBSCRIBED
        return classic.NO_SUCH_TOPIC

    def _create(self, name: str, number: int, peer: ClassicPeer) -> bytes:
        # Even a CREATION that fails unbinds the number, or its messages would go to the topic before.
        peer.bound_topics.pop(number, None)
        if not name or len(peer.bound_topics) >= MAX_BOUND_TOPICS:
            return classic.NO_SUCH_TOPIC
        code, _ = self._exchange.create(name)
        if code == Code.LIMIT:
            return classic.NO_SUCH_TOPIC
        peer.bound_topics[number] = name
        return classic.CREATED if code == Code.OK else classic.ALREADY_EXISTS

    def _publish(self, packet: ClassicPacket, peer: ClassicPeer, now: float) -> bytes:
        topic = self._exchange.topics.get(peer.bound_topics.get(packet.topic, ""))
        if topic is None:
            return classic.NO_SUCH_TOPIC
        if topic.name not in peer.streams and len(peer.streams) >= MAX_BOUND_TOPICS:
            peer.streams.clear()
        stream, previous = peer.streams.get(topic.name) or (self._random.getrandbits(64), 0)
        peer.streams[topic.name] = stream, previous + 1
        batch = Batch.of_one(
            stream, previous + 1, format_address(peer.path.remote), Contents([packet.text]), now
        )
        self._exchange.publish(topic, batch, now)
        return classic.PUBLISHED
