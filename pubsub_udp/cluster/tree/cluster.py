"""Builds the parts of a routed network, and joins them to the broker's core and its links."""

from collections.abc import Collection, Sequence

from pubsub_udp.broker import cluster
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.core import TIDY_INTERVAL, BrokerCore
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Answer, OnAnswer, Receipt, Then
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.tree.absent_stores import AbsentStores
from pubsub_udp.cluster.tree.backlog_queries import BacklogQueries
from pubsub_udp.cluster.tree.backlogs import Backlogs
from pubsub_udp.cluster.tree.catch_up import CatchUp
from pubsub_udp.cluster.tree.client_routes import ClientRoutes
from pubsub_udp.cluster.tree.dispatcher import Dispatcher
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.group_homes import GroupHomes
from pubsub_udp.cluster.tree.group_relays import GroupRelays
from pubsub_udp.cluster.tree.history_queries import HistoryQueries
from pubsub_udp.cluster.tree.hop import Hop, Ingress
from pubsub_udp.cluster.tree.identities import STORE_BIT, Identities
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.local_delivery import LocalDelivery
from pubsub_udp.cluster.tree.neighbour import Neighbours
from pubsub_udp.cluster.tree.outbox import Outbox
from pubsub_udp.cluster.tree.pause_warning import PauseWarning
from pubsub_udp.cluster.tree.remote_calls import RemoteCalls
from pubsub_udp.cluster.tree.router import MODELS, Router
from pubsub_udp.cluster.tree.status import TreeStatus
from pubsub_udp.cluster.tree.topic_sync import TopicSync
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire import peering
from pubsub_udp.wire.control import PEER_PREFIX, TRACE_TOPIC, Advertise, Code, Command, Join, Subscribe
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.peering import (
    BacklogUpdate,
    Claim,
    Fact,
    GiveUp,
    Offer,
    RemoteSubscription,
    TopicUpdate,
)


class TreeCluster:
    """It is the core's `Events` and `Forwarder`. Every broker has all topics, so there is no placement."""

    def __init__(self, core: BrokerCore, links: LinkManager, now: float) -> None:
        context = self._context = core.context
        settings, own = context.settings, links.own.instance
        model = MODELS[settings.routing](settings.covering, context.trace)
        router = self.router = Router(peering.Links(own, 0, settings.name, settings.rendezvous), model, self)
        self.links = links
        self._tidy_at = 0.0
        self._pause_warning = PauseWarning(router.convergence, context.logger)
        self.neighbours = Neighbours()
        self._local = LocalDelivery(core)
        is_capable = bool(links.own.capabilities & Capability.BACKLOGS)
        self._identities = Identities(own, is_capable, core, self.neighbours)
        self._origin = self._identities.origins.get(own, own)
        self._absent_stores = AbsentStores(settings, self._identities, self._local)
        self._incarnations = Incarnations(
            own, core, self._local, self.neighbours, self._identities, self._absent_stores, now
        )
        self.forwarding = Forwarding(router, core, self._local, self.neighbours, self._incarnations)
        self.catch_up = CatchUp(settings, core.log.replay_buffer, self._incarnations)
        self.outbox = Outbox(router, self.forwarding, self.catch_up, self._incarnations)
        self._backlog_queries = BacklogQueries(router, self.neighbours)
        self._backlogs = Backlogs(core, self.forwarding, self.outbox, self.catch_up, self._backlog_queries)
        self._homes = GroupHomes(router, core)
        self._calls = RemoteCalls(router, core, self.neighbours, self._homes)
        self._relays = GroupRelays(router, core, self._homes, self._calls)
        self._queries = HistoryQueries(router, core, self.neighbours)
        self._topic_sync = TopicSync(router, core)
        self._client_routes = ClientRoutes(router, core)
        links.owner = Dispatcher(
            self.neighbours, router, self.forwarding, self._calls, self._queries, self._incarnations
        )
        context.events = context.forwarder = self
        core.status_sources.append(
            TreeStatus(
                router,
                links,
                self.neighbours,
                self.catch_up,
                self.forwarding,
                self._backlogs,
                self._absent_stores,
            ).add_rows
        )
        core.evictors.append(self._evict)

    def start(self, now: float) -> None:
        """Take up what the store knows of the network, once the log has been restored."""
        self._identities.start(now)
        self._backlogs.start(list(self.links.dials), now)
        for peer in self._backlogs.absent.values():
            if peer.key & STORE_BIT:
                self._absent_stores.add(peer.key, peer.name, peer.left_at)

    @property
    def is_alone(self) -> bool:
        """Return whether nothing has to be kept for other brokers, or asked of them."""
        has_others = self.neighbours.by_link or self.catch_up.absent or self._absent_stores
        return not has_others and self.router.is_ready and self.outbox.is_empty

    @property
    def has_work(self) -> bool:
        """This and `advance` run for every datagram, so they look at the tables before they call anything."""
        return self.router.has_work or bool(
            self.outbox.due or (self._backlogs.senders and self._backlogs.has_work)
        )

    @property
    def is_linked(self) -> bool:
        """Return whether each peer that this broker calls is in its network, or known not to be there."""
        edges = self.router.tree.edges
        return self.router.is_ready and all(
            dial.link.connection.id in edges if dial.link else dial.problem or dial.is_self
            for dial in self.links.dials
        )

    @property
    def is_drained(self) -> bool:
        return self.outbox.is_drained and self.router.is_ready

    def is_whole(self, names: Collection[str]) -> bool:
        """Return whether the network consists of these brokers, and has converged."""
        return len(self.router.tree.brokers) == len(names) and self.router.is_settled

    def deadline(self) -> float:
        return NEVER

    def leave(self) -> None:
        self.router.announce(leaving=True)

    def advance(self, now: float) -> None:
        if self.router.has_work:
            self.router.advance(now)
        if self._backlogs.senders and self._backlogs.has_work:
            self._backlogs.advance(now)
        if self.outbox.due:
            self.outbox.advance(now)
        if self._homes.answerable:
            self._homes.advance(now)

    def review(self, now: float) -> None:
        self._pause_warning.review(now)
        self.outbox.review(now)
        self._review_groups(now)
        self.catch_up.expire(now)
        self._identities.review(now)
        self._backlogs.review(now)
        self._absent_stores.review(now)
        self.router.topology.forget_unreachable(now)
        if brokers := self._incarnations.give_up(now):
            self.catch_up.forget(brokers, now)
        if now >= self._tidy_at:
            self._tidy_at = now + TIDY_INTERVAL
            for neighbour in self.neighbours.by_link.values():
                neighbour.retire_idle_channels(now)

    # The core calls these.

    def admit(self, session: Session, now: float) -> Code:
        code = self._client_routes.admit(session)
        if code == Code.OK and session.is_returning:
            self._incarnations.note_returning_client(now)
        return code

    def notify(self, event: cluster.Event) -> None:
        match event:
            case cluster.PresenceEvent(session, is_away):
                self._client_routes.on_presence(session, is_away)
            case cluster.SubscriptionEvent(client, pattern, where, present) if pattern != TRACE_TOPIC:
                self._set_fact(RemoteSubscription(pattern, str(where), client), present)
                self._backlog_queries.on_subscription(pattern, str(where), present)
            case cluster.AdvertisementEvent(client, topic, filters, strength, present):
                for each in self.outbox.advertisements_for(topic, filters):
                    (self.outbox.advertise if present else self.router.release)(each)
                if strength is not None:
                    self._set_fact(Claim(topic, client, strength), present)
            case cluster.ServiceEvent(client, command, present):
                self._set_fact(Offer(command, client), present)
            case cluster.TopicEvent(name, history, state):
                self._topic_sync.on_own_change(name, history, state)

    def when_settled(self, then: Then, now: float, change: Subscription | Advertise | None = None) -> None:
        if isinstance(change, Subscription) and change.is_durable:
            self._identities.add_patterns(change.patterns, now)
        if isinstance(change, Subscription) and self._queries.postpone(change, then):
            return
        if self.is_alone:
            then(now)
        else:
            self.router.when_settled(then)

    def may_be_wanted(self, topic: str) -> bool:
        return not self.is_alone and (not self.router.is_ready or self.router.model.may_be_wanted(topic))

    def refusal(self, recipient: str | None) -> Answer | None:
        if recipient is not None and (self.is_alone or recipient in self._context.sessions):
            return Code.NO_SUCH_CLIENT, ""
        queued = self.outbox.bytes
        return self._context.limits.refusal("total_queue_bytes", queued) if queued else None

    def forward(
        self, topic: str, batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> bool:
        if not self._incarnations.has_published and not topic.startswith("$"):
            self._incarnations.note_first_message(now)
        if self._backlogs.is_keeping:
            self._backlogs.on_published(topic, batch, now)
        if self.is_alone:
            return False
        recipient = batch.head.handling.recipient
        if recipient is None or recipient in self._context.sessions:
            self._local.deliver(topic, batch, self._origin, receipt, now)
        if recipient not in self._context.sessions:
            self.outbox.put(topic, batch, advertised if recipient is None else (), receipt, now)
        return True

    def forward_repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        recipient = batch.head.handling.recipient
        if recipient is None or self.is_alone or recipient in self._context.sessions:
            self.outbox.wait_for_earlier(topic, receipt, now)
        else:
            self.outbox.put(topic, batch, (), receipt, now)  # Only its recipient's broker knows its fate.

    def fetch_past(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        if has_others := bool(self.neighbours.by_link):
            self._queries.start(subscription, request, now)
            if subscription.is_durable and request.history and not request.standing_us:
                subscription.has_fetched_history = True
                self._incarnations.downtime.expect_loss()
        elif request.retained and not request.standing_us:
            self._queries.retained_catch_up.note_asked(subscription)
        return has_others

    def join(self, membership: Membership, join: Join, then: OnAnswer, now: float) -> bool:
        self._relays.join(membership, join, then, now)
        return True

    def call(self, caller: str, command: Command, request: OpenRequest, now: float) -> None:
        self._calls.ask(caller, command, request, now)

    # The router calls these.

    def on_epoch(self, before: Tree, joined: list[Hop], now: float) -> None:
        for neighbour in self.neighbours.by_link.values():
            neighbour.abandon_epoch(now)
        self._topic_sync.on_epoch(joined)
        self._absent_stores.on_epoch(before, self.router.tree, now)
        self._incarnations.on_epoch(before, self.router.tree, now)
        self._backlog_queries.on_epoch()
        self._backlogs.on_epoch(before, now)
        self.outbox.on_epoch(before, now)
        self._queries.on_epoch(now)

    def on_ready(self, now: float) -> None:
        self._incarnations.on_ready(self.router.tree)
        self._topic_sync.on_ready()
        self._client_routes.act_on_changes(now)
        if self.router.directory.has_group_news:
            self._review_groups(now)

    def on_topic_update(self, update: TopicUpdate, hop: Hop) -> None:
        self._topic_sync.on_update(update, hop)

    def on_backlog_update(self, update: BacklogUpdate, hop: Hop, now: float) -> None:
        if not isinstance(update, GiveUp):
            self._backlog_queries.receive(update, hop)
        elif hop.link in self.router.tree_hops:
            self._give_up(update.name, now)
            self._spread(update, hop)

    def _evict(self, name: str, now: float) -> bool:
        """Give up the absent broker that an operator names, at every broker in reach."""
        peer = name.removeprefix(PEER_PREFIX)
        self.router.update_tree(now)
        if is_given_up := peer != name and self._give_up(peer, now):
            self._spread(GiveUp(peer), None)
        return is_given_up

    def _give_up(self, name: str, now: float) -> bool:
        if brokers := self._incarnations.give_up_name(name, now):
            self.catch_up.forget(brokers, now)
        found = [self._backlogs.give_up(name, now), self._absent_stores.give_up(name)]
        if is_known := any(found) or bool(brokers):
            self._context.logger.warning("gave up the peer %r, and keeps nothing more for it", name)
        return is_known

    def _spread(self, update: GiveUp, came_from: Ingress) -> None:
        for hop in self.router.tree_hops.values():
            if hop is not came_from and self.neighbours.at(hop).knows_backlogs:
                hop.update(update)

    def _review_groups(self, now: float) -> None:
        self.router.directory.has_group_news &= not self.router.is_ready
        self._homes.review(now)
        self._relays.review(now)

    def _set_fact(self, fact: Fact, present: bool) -> None:
        (self.router.hold if present else self.router.release)(fact)
