"""Turns the requests of classic clients into calls of the core. Each gets an ACK, and then an answer."""

from collections import OrderedDict, deque
from dataclasses import replace
from functools import partial
from typing import Any, Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.frontends.classic.peer import ClassicCounts, ClassicPeer
from pubsub_udp.broker.subscription import Backlog
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_classic_topic
from pubsub_udp.transport.node import NEVER, Address, Path, Transmit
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
LARGEST_BATCH: Final = MAX_DATAGRAM + 256  # A batch also has a head, with the client's address.
UNLIMITED: Final = 1 << 62
_REQUESTS: Final = (Kind.CREATION, Kind.PUBLICATION, Kind.SUBSCRIPTION, Kind.UNSUBSCRIPTION)


class ClassicFrontEnd:
    def __init__(self, core: BrokerCore, is_enabled: bool) -> None:
        self.counts = ClassicCounts()
        self.peers: OrderedDict[Address, ClassicPeer] = OrderedDict()  # least recently heard first
        self.is_in_use = False
        self._core = core
        self._context = core.context
        self._is_enabled = is_enabled
        self._refused = 0
        unlimited = replace(core.context.settings, queue_bytes=UNLIMITED, total_queue_bytes=UNLIMITED)
        self._backlog = Backlog(unlimited, core.context.limits, core.context.logger)
        self._acks: list[Transmit] = []
        self._unscheduled: list[tuple[ClassicPeer, Transmit]] = []
        self._answers: deque[tuple[float, Transmit]] = deque()
        self._busy: dict[ClassicPeer, None] = {}
        core.evictors.append(self._evict)
        core.status_sources.append(self._add_status)

    @property
    def is_idle(self) -> bool:
        return not (self._answers or self._busy)

    def receive(self, data: bytes, path: Path, now: float) -> None:
        if not self._is_enabled:
            self._refused += 1
            return
        self.is_in_use, packet = True, decode_classic(data)
        if packet.kind == Kind.ACK:
            if peer := self.peers.get(path.remote):
                self.peers.move_to_end(path.remote)
                peer.on_ack(packet, now)
            return
        # Without an ACK, the request comes again.
        if not self._context.is_accepting or self._core.log.read_problem(None):
            return
        if packet.kind == Kind.PUBLICATION and self._context.forwarder.refusal(None):
            return
        self._acks.append(Transmit.single(classic_ack(data), path))
        if packet.kind not in _REQUESTS:
            return
        peer = self._peer_at(path, now)
        peer.take_offered(now)
        peer.padded = len(data) == MAX_DATAGRAM
        if reason := self._unavailable_reason(packet, peer):
            refusal = packet._replace(kind=Kind.MESSAGE, text=_not_now(reason))
            self._unscheduled.append((peer, Transmit.single(encode_classic(refusal, peer.padded), path)))
            return
        if not packet.sequence or packet != peer.last_request:
            peer.last_answer = self._carry_out(packet, peer, now)
            peer.last_request = packet
        answer = encode_classic(packet._replace(kind=Kind.MESSAGE, text=peer.last_answer), peer.padded)
        entry = peer, Transmit.single(answer, path)
        tell = partial(
            self._core.log.when_kept, lambda code, _: self._unscheduled.extend([entry] * (code == Code.OK))
        )
        if packet.kind == Kind.PUBLICATION:
            tell(now)
        else:
            self._context.events.when_settled(tell, now)

    def poll(self, now: float) -> list[Transmit]:
        transmits, self._acks = self._acks, []
        while self._unscheduled:  # The delay counts from now, when the ACK leaves.
            peer, answer = self._unscheduled.pop(0)
            self._answers.append((now + ANSWER_DELAY, answer))
            if peer.last_answer == classic.SUBSCRIBED:
                peer.quiet_until = now + ANSWER_DELAY
        while self._answers and self._answers[0][0] <= now:
            transmits.append(self._answers.popleft()[1])
        for peer in list(self._busy):
            if peer.is_silent(now):
                self._context.logger.info("classic subscriber %s is silent, and forgotten", peer.session.name)
                self._forget(peer, now)
            elif datagram := peer.next_datagram(now):
                transmits.append(Transmit.single(datagram, peer.path))
            elif peer.deadline() == NEVER:
                del self._busy[peer]
        return transmits

    def deadline(self) -> float:
        answer_at = self._answers[0][0] if self._answers else NEVER
        return min([answer_at, *(peer.deadline() for peer in self._busy)])

    def _evict(self, address: str, now: float) -> bool:
        found = [peer for peer in self.peers.values() if peer.session.name == address]
        for peer in found:
            self._forget(peer, now)
        return bool(found)

    def _add_status(self, status: dict[str, Any]) -> None:
        status["dropped"]["classic_skipped"] = self.counts.skipped
        status["dropped"]["classic_overflowed"] = self.counts.overflowed
        status["dropped"]["classic_off"] = self._refused

    def _unavailable_reason(self, packet: ClassicPacket, peer: ClassicPeer) -> str | None:
        log = self._core.log
        if log.is_replicated:
            return None
        if packet.kind == Kind.PUBLICATION:
            return log.append_problem(peer.bound_topics.get(packet.topic, ""), LARGEST_BATCH)
        is_new_topic = packet.text.decode(errors="replace") not in self._core.topics.by_name
        return log.bookkeeping_problem(None) if is_new_topic or log.is_unwritable else None

    def _peer_at(self, path: Path, now: float) -> ClassicPeer:
        if path.remote not in self.peers:
            if len(self.peers) >= MAX_PEERS:
                idle = (peer for peer in self.peers.values() if not peer.subscribed)
                self._forget(next(idle, next(iter(self.peers.values()))), now)
            self.peers[path.remote] = ClassicPeer(path, self.counts, self._busy, self._core, self._backlog)
        self.peers.move_to_end(path.remote)
        peer = self.peers[path.remote]
        peer.path = path
        return peer

    def _forget(self, peer: ClassicPeer, now: float) -> None:
        self._core.sessions.release(peer.session, now)
        del self.peers[peer.path.remote]
        self._busy.pop(peer, None)

    def _carry_out(self, packet: ClassicPacket, peer: ClassicPeer, now: float) -> bytes:
        if self._core.log.is_replicated:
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
        if name in self._core.topics.by_name and packet.kind == Kind.SUBSCRIPTION:
            peer.subscribe(name, packet.topic, now)
            return classic.SUBSCRIBED
        if name in peer.subscribed:
            peer.unsubscribe(name, now)
            return classic.UNSUBSCRIBED
        return classic.NO_SUCH_TOPIC

    def _create(self, name: str, number: int, peer: ClassicPeer) -> bytes:
        # Even a CREATION that fails unbinds the number, or its messages would go to the topic before.
        peer.bound_topics.pop(number, None)
        if not name or len(peer.bound_topics) >= MAX_BOUND_TOPICS:
            return classic.NO_SUCH_TOPIC
        code, _ = self._core.topics.create(name)
        if code == Code.LIMIT:
            return classic.NO_SUCH_TOPIC
        peer.bound_topics[number] = name
        return classic.CREATED if code == Code.OK else classic.ALREADY_EXISTS

    def _publish(self, packet: ClassicPacket, peer: ClassicPeer, now: float) -> bytes:
        topic = peer.bound_topics.get(packet.topic, "")
        if topic not in self._core.topics.by_name:
            return classic.NO_SUCH_TOPIC
        if topic not in peer.streams and len(peer.streams) >= MAX_BOUND_TOPICS:
            peer.streams.clear()
        stream, previous = peer.streams.get(topic) or (self._context.random.getrandbits(64), 0)
        peer.streams[topic] = stream, previous + 1
        batch = Batch.of_one(stream, previous + 1, peer.session.name, Contents([packet.text]), now)
        code, reason = self._core.publishing.publish(peer.session, topic, batch, None, now)
        return classic.PUBLISHED if code == Code.OK else _not_now(reason)


def _not_now(reason: str) -> bytes:
    return f"Not now: {reason}.".encode()
