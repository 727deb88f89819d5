"""The broker as a node: both dialects on one port, over one exchange."""

from collections.abc import Callable, Iterator
from functools import partial
from math import ceil
from random import Random
from typing import Any, Final

from pubsub_udp.broker.admin import make_listing, run_own_command
from pubsub_udp.broker.commands import Commands
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.frontends.classic.frontend import ClassicAdapter
from pubsub_udp.broker.keeping import Persistence
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.lazy_tables import materialize
from pubsub_udp.broker.listings import Listings
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.broker.settings import ROUTINGS, BrokerSettings
from pubsub_udp.broker.status import status
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.cluster.tree.cluster import TreeCluster
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.node.environment import NOWHERE, Environment
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.link_options import REPAIR_MODES
from pubsub_udp.transport.listener import Listener, Peer
from pubsub_udp.transport.node import NEVER, Log, Path, SendError, Transmit
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import directions, is_windowed, segments
from pubsub_udp.wire.handshake import Cts, Repair, Routing, Rts
from pubsub_udp.wire.header import FROM_LISTENER

REVIEW_INTERVAL: Final = 0.5
TIDY_INTERVAL: Final = 30.0
LONGEST_TOLD_GRACE: Final = 0xFFFF_FFFF


class BrokerNode:
    def __init__(
        self,
        settings: BrokerSettings,
        window: int,
        random: Random,
        log: Log,
        site: Environment = NOWHERE,
        now: float = 0.0,
    ) -> None:
        """`window` is how many datagrams the socket can hold."""
        self.exchange = Exchange(settings)
        self.commands = Commands(self.exchange)
        listings = Listings(self.exchange.lookups, partial(make_listing, self))
        self._facilities = Facilities(
            self.exchange, self.commands, partial(run_own_command, self), listings, log
        )
        incarnation, routing = random.getrandbits(64), ROUTINGS[settings.routing]
        keepalive_ms = round(settings.peer_keepalive * (500 if routing == Routing.RING else 1000))
        repair, is_metered = REPAIR_MODES[settings.repair], settings.link == "metered"
        introduction = Cts(
            0,
            incarnation=incarnation,
            keepalive_ms=keepalive_ms,
            window=window,
            name=settings.name,
            routing=routing,
            capabilities=site.capabilities,
            repair=repair,
            metered=is_metered,
            datagram_limit=settings.mtu,
            grace_s=ceil(min(settings.grace, LONGEST_TOLD_GRACE)),
        )
        self.keeping = Persistence(self.exchange, site, random, log)
        self.journal = self.exchange.journal = self.keeping.journal
        self.listener = Listener(
            introduction._replace(tells_gaps=self.keeping.tells_gaps),
            self._admit,
            random,
            settings.handshake_rate,
            settings.total_reassembly_bytes,
        )
        self.sessions = Sessions(self._facilities, self.listener, random)
        as_peer = Rts(
            settings.name,
            incarnation,
            keepalive_ms,
            FIRST_CREDIT,
            window,
            settings.mtu,
            routing=routing,
            capabilities=site.capabilities,
            repair=Repair.UNSPECIFIED if repair == Repair.AUTO else repair,
            metered=is_metered,
        )
        self.links = LinkManager(as_peer, self.listener, random, log)
        for addresses in site.peers:
            self.links.dial(addresses)
        self.network: TreeCluster | RingCluster
        if self.journal and routing == Routing.RING:
            parts = self._facilities, self.sessions, self.links, self.journal
            self.network = RingCluster(*parts, self.keeping.facts, site.address, site.announced, random)
        else:
            self.network = TreeCluster(
                self._facilities, self.sessions, self.links, self.keeping.facts, random, now
            )
        self.exchange.federation, self.links.owner = self.network, self.network.link_owner
        self.keeping.start(now)
        self.sessions.presence.admit_loss(self.network.owns)
        if site.keys:
            self.set_keys(site.keys, now)
        self._speaks_classic = settings.classic and site.keys is None
        self._classic_refused = 0
        self.dropped_log_lines: Callable[[], int] = lambda: 0  # only the log's writer can know
        self._has_heard_classic = False
        self.classic = ClassicAdapter(self.exchange, random, log)
        self._review_at = 0.0
        self._tidy_at = 0.0
        self._polled_at = 0.0

    def status(self, now: float) -> dict[str, Any]:
        """Return the whole status at once, as plain data."""
        return dict(materialize(self.tables(now)))

    def tables(self, now: float) -> dict[str, Any]:
        """Return the status with its long lists lazy, so that they cost nothing until they are read."""
        tables = status(self._facilities, self.sessions, self.classic, now)
        validator = self.listener.validator
        tables["dropped"] |= {"classic_off": self._classic_refused, "wrong_key": validator.wrong_keys}
        tables["dropped"]["log_lines"] = self.dropped_log_lines()
        tables["limits"] = self.exchange.limits.table(
            {
                "handshake_rate": validator.over_rate,
                "total_reassembly_bytes": self.listener.reassembly.closed,
                "max_streams": self.exchange.cursors.forgotten,
                **self.exchange.history.evicted,
            }
        )
        self.network.add_rows(tables)
        if self.journal:
            self.journal.add_rows(tables, now)
        return tables

    def set_keys(self, keys: Keyring, now: float) -> None:
        """Connections whose key is no longer among them end."""
        self.listener.set_secrets(keys.secrets)
        self.sessions.set_keys(keys, now)
        self.links.set_keys(keys, now)

    def stop_accepting(self) -> None:
        """Confirms nothing more, so that publishers keep their messages for the next broker."""
        self.exchange.accepting = False
        self.network.leave()

    def is_drained(self, now: float) -> bool:
        """Whether every subscriber that is present has all that was confirmed."""
        peers = (
            self.sessions.by_name[each.client].member.peer for each in self.exchange.backlog.subscriptions
        )
        is_idle = self.classic.is_idle and self.network.is_drained and self.keeping.is_drained
        return is_idle and not any(peer and peer.is_responsive(now) for peer in peers)

    def close_all(self, now: float) -> None:
        self.links.close_all(now)
        self.sessions.close_all(now)

    @property
    def is_closed(self) -> bool:
        accepted = self.listener.peers.values()
        return all(peer.connection.closed_by_peer for peer in accepted) and not self.links.up

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        # The kernel may join datagrams of the two connections to a broker that calls us as we call it.
        ways = set(directions(data, segment_size)) if self.links.dials else ()
        if is_windowed(data) and len(ways) < 2:
            (self.links if FROM_LISTENER in ways else self.listener).receive(data, segment_size, path, now)
            return
        for datagram in segments(data, segment_size):
            try:
                if is_windowed(datagram):
                    self.receive(datagram, segment_size, path, now)
                elif self._speaks_classic:
                    self._has_heard_classic = True
                    self.classic.receive(datagram, path, now)
                else:
                    self._classic_refused += 1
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
            for part in (self.exchange, self.sessions, self.links, self.network):
                part.review(now)
            self.keeping.review(now)
        if now >= self._tidy_at:
            self._tidy_at = now + TIDY_INTERVAL
            self.network.tidy(now)
            for by_number in self.exchange.subscriptions.values():
                for subscription in by_number.values():
                    subscription.retire_idle_feeds(now)
        if self.exchange.lookups.running:
            self.exchange.lookups.advance(now)
        if self.journal:
            self.keeping.advance(bool(self.links.up), now)
        self.network.advance(now)
        if self.exchange.trace.events:
            self.sessions.presence.publish_trace(now)
        self._polled_at = now
        yield from self.listener.poll(now)
        if self.links.dials:
            yield from self.links.poll(now)
        if self._has_heard_classic:
            yield from self.classic.poll(now)

    def deadline(self) -> float:
        """Parts that are not in use are not asked, since this runs for every wake-up."""
        exchange, links = self.exchange, self.links
        if (
            exchange.lookups.running
            or exchange.trace.events
            or self.network.has_work
            or (self.journal and self.keeping.has_work(self._polled_at))
            or self.listener.has_work  # one connection's poll can give another work
            or (links.dials and links.has_work)
        ):
            return self._polled_at
        return min(
            self._review_at,
            self.listener.deadline(),
            links.deadline() if links.dials else NEVER,
            self.classic.deadline() if self._has_heard_classic else NEVER,
            self.network.deadline(),
        )

    def _admit(self, peer: Peer, rts: Rts, now: float) -> Code:
        if rts.routing and self.exchange.limits.refusal("max_peers", len(self.links.up) + 1):
            return Code.LIMIT
        return (self.links if rts.routing else self.sessions).admit(peer, rts, now)
