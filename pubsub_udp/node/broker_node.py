"""A whole broker as a `Node`: it builds the core, the front ends and the cluster, all on one port."""

from collections.abc import Iterator
from functools import partial
from math import ceil
from random import Random
from typing import TYPE_CHECKING, Any, Final

from pubsub_udp.broker.context import Context
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.frontends.classic.frontend import ClassicFrontEnd
from pubsub_udp.broker.frontends.native.frontend import NativeFrontEnd
from pubsub_udp.broker.inspection import Counters, counters
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.lazy_tables import materialize
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.settings import ROUTINGS, BrokerSettings
from pubsub_udp.broker.status import status
from pubsub_udp.broker.topics import Topics
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.cluster.ring.saved_state import check_store, recall_saved
from pubsub_udp.cluster.tree.cluster import TreeCluster
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.node.environment import NOWHERE, Environment
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.link_options import REPAIR_MODES
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.transport.node import Address, Logger, Path, SendError, Transmit
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import directions, is_windowed, segments
from pubsub_udp.wire.handshake import Cts, Repair, Routing, Rts
from pubsub_udp.wire.header import FROM_LISTENER

if TYPE_CHECKING:  # A broker without MQTT starts faster without these imports.
    from pubsub_udp.broker.frontends.mqtt.frontend import MqttFrontEnd
    from pubsub_udp.node.session_clients import SessionClients

REVIEW_INTERVAL: Final = 0.5
# The status shows these in this order. The front ends and the runtime fill them in.
DROP_COUNTS: Final = (
    "malformed",
    "stray",
    "classic_skipped",
    "classic_overflowed",
    "classic_off",
    "wrong_key",
    "log_lines",
)
LONGEST_TOLD_GRACE: Final = 0xFFFF_FFFF


class BrokerNode:
    def __init__(
        self,
        settings: BrokerSettings,
        window: int,
        random: Random,
        logger: Logger,
        environment: Environment = NOWHERE,
        now: float = 0.0,
    ) -> None:
        """`window` is how many datagrams the socket can hold."""
        context, has_peers = Context(settings, random, logger), bool(environment.peers)
        topics = Topics(context)
        log = MessageLog(context, topics, environment.store, has_peers)
        check_store(log, has_peers)
        as_listener, as_caller = _greetings(context, window, environment.capabilities, log.has_every_message)
        self.listener = Listener(
            as_listener, self._admit, random, settings.handshake_rate, settings.total_reassembly_bytes
        )
        core = self.core = BrokerCore(context, topics, log)
        core.status_sources.append(lambda status: status["dropped"].update(dict.fromkeys(DROP_COUNTS, 0)))
        self.native = NativeFrontEnd(core, self.listener)
        self.classic = ClassicFrontEnd(core, is_enabled=settings.classic and environment.keys is None)
        self.links = LinkManager(as_caller, self.listener, random, logger)
        for addresses in environment.peers:
            self.links.dial(addresses)
        self.cluster = (
            RingCluster(core, self.links, environment.address, environment.announced)
            if log.is_replicated
            else TreeCluster(core, self.links, now)
        )
        self.mqtt: MqttFrontEnd | None = None
        self._session_clients: SessionClients | None = None
        if environment.has_mqtt:
            self._add_mqtt(environment.address, window)
        view = recall_saved(log.facts).view
        log.recovery.start(view.epoch if view else 0, now)
        if isinstance(self.cluster, TreeCluster):
            self.cluster.start(now)
        core.presence.report_lost_announcements(context.placement.owns)
        if environment.keys:
            self.set_keys(environment.keys, now)
        self._review_at = self._polled_at = 0.0

    def status(self, now: float) -> dict[str, Any]:
        """Return the whole status at once, as plain data."""
        return dict(materialize(status(self.core, now)))

    def counters(self) -> Counters:
        return counters(self.core)

    def set_keys(self, keys: Keyring, now: float) -> None:
        """Use these keys from now on, and end the connections whose key is not among them."""
        self.listener.set_secrets(keys.secrets)
        self.core.sessions.set_keys(keys, now)
        self.links.set_keys(keys, now)

    def stop_accepting(self) -> None:
        """Confirm nothing more, so that publishers keep their messages for the next broker."""
        if self.mqtt:
            self.mqtt.publish_wills(self._polled_at)
        self.core.context.is_accepting = False
        self.cluster.leave()
        if self.mqtt and self._session_clients:  # Other members serve them while this one hands over.
            self.mqtt.close_all(self._polled_at)

    def is_drained(self, now: float) -> bool:
        if self.mqtt and self._session_clients and not self.mqtt.is_closed:
            return False
        return self.classic.is_idle and self.cluster.is_drained and self.core.is_drained(now)

    def close_all(self, now: float) -> None:
        if self.mqtt:
            self.mqtt.close_all(now)
        self.core.context.refusals.report_left_out()
        self.links.close_all(now)
        for peer in self.listener.peers.values():
            peer.connection.close(Code.SHUTTING_DOWN, now)

    @property
    def is_closed(self) -> bool:
        accepted = self.listener.peers.values()
        has_sessions = self.mqtt is not None and not self.mqtt.is_closed
        return all(peer.connection.closed_by_peer for peer in accepted) and not (
            self.links.up or has_sessions
        )

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        clients = self._session_clients
        if clients and clients.ids and not (data := clients.take_own(data, segment_size, path, now)):
            return
        # The kernel may join datagrams of the two connections to a broker that calls us as we call it.
        ways = directions(data, segment_size) if self.links.dials else b""
        if is_windowed(data) and FROM_LISTENER not in ways:
            self.listener.receive(data, segment_size, path, now)
            return
        if is_windowed(data) and 0 not in ways:
            self.links.receive(data, segment_size, path, now)
            return
        for datagram in segments(data, segment_size):
            try:
                if is_windowed(datagram):
                    self.receive(datagram, segment_size, path, now)
                else:
                    self.classic.receive(datagram, path, now)
            except MalformedPacket:
                self.listener.drops.malformed += 1

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.listener.unreachable(start_of_datagram, now)
        self.links.unreachable(start_of_datagram, now)

    def send_failed(self, error: SendError, now: float) -> None:
        self.links.send_failed(error, now)

    def poll(self, now: float) -> Iterator[Transmit]:
        if now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            for part in (self.core, self.links, self.cluster):
                part.review(now)
        self.core.advance(now)
        self.cluster.advance(now)
        self._polled_at = now
        if self.mqtt:
            self.mqtt.poll(now)
            if self._session_clients:
                yield from self._session_clients.take_transmits()
        yield from self.listener.poll(now)
        if self.links.dials:
            yield from self.links.poll(now)
        if self.classic.is_in_use:
            yield from self.classic.poll(now)

    def deadline(self) -> float:
        """This runs for every wake-up, so it does not ask the parts that are not in use."""
        links = self.links
        if (
            self.core.has_work(self._polled_at)
            or self.cluster.has_work
            or self.listener.has_work  # One connection's poll can give another work.
            or (links.dials and links.has_work)
            or (self.mqtt and self.mqtt.has_work)
        ):
            return self._polled_at
        deadline = min(min(self._review_at, self.listener.deadline()), self.cluster.deadline())
        if links.dials:
            deadline = min(deadline, links.deadline())
        if self.classic.is_in_use:
            deadline = min(deadline, self.classic.deadline())
        return min(deadline, self.mqtt.deadline()) if self.mqtt else deadline

    def _add_mqtt(self, address: Address, window: int) -> None:
        from pubsub_udp.broker.frontends.mqtt.frontend import MqttFrontEnd

        self.mqtt = MqttFrontEnd(self.core)
        if self.core.log.is_replicated:
            from pubsub_udp.node.ring_backend import RingBackend
            from pubsub_udp.node.session_clients import SessionClients

            self._session_clients = SessionClients(self.mqtt.context, address, window)
            self.mqtt.new_backend = partial(RingBackend, self._session_clients)

    def _admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        if rts.routing and self.core.context.limits.refusal("max_peers", len(self.links.up) + 1):
            return Code.LIMIT
        return (self.links if rts.routing else self.native).admit(peer, rts, now)


def _greetings(context: Context, window: int, capabilities: int, tells_gaps: bool) -> tuple[Cts, Rts]:
    """Return how the broker introduces itself when it is called, and when it calls a peer."""
    settings = context.settings
    routing, repair = ROUTINGS[settings.routing], REPAIR_MODES[settings.repair]
    incarnation = context.random.getrandbits(64)
    keepalive = settings.peer_keepalive / (2 if routing == Routing.RING else 1)  # A ring fails over sooner.
    common: dict[str, Any] = {
        "name": settings.name,
        "keepalive_ms": round(keepalive * 1000),
        "window": window,
        "routing": routing,
        "capabilities": capabilities,
        "metered": settings.link == "metered",
        "datagram_limit": settings.mtu,
    }
    grace_s = ceil(min(settings.grace, LONGEST_TOLD_GRACE))
    answer = Cts(0, incarnation=incarnation, repair=repair, grace_s=grace_s, tells_gaps=tells_gaps, **common)
    asked_repair = Repair.UNSPECIFIED if repair == Repair.AUTO else repair
    return answer, Rts(instance=incarnation, credit=FIRST_CREDIT, repair=asked_repair, **common)
