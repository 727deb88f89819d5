"""Joins one broker's exchange, sessions and links to the network."""

from collections.abc import Collection, Sequence
from random import Random
from typing import Any

from pubsub_udp.broker.advertisements import Advertisement
from pubsub_udp.broker.answer import Answer
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.cluster import Federation
from pubsub_udp.broker.exchange import Topic
from pubsub_udp.broker.open_requests import OpenRequest
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.tree.client_routes import ClientRoutes
from pubsub_udp.cluster.tree.convergence import Then
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.history_queries import HistoryQueries
from pubsub_udp.cluster.tree.hop import Hop
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.local_delivery import LocalDelivery
from pubsub_udp.cluster.tree.neighbour import Neighbours
from pubsub_udp.cluster.tree.outbox import Outbox
from pubsub_udp.cluster.tree.reception import Reception
from pubsub_udp.cluster.tree.remote_calls import RemoteCalls
from pubsub_udp.cluster.tree.router import MODELS, Router
from pubsub_udp.cluster.tree.status import add_network_rows
from pubsub_udp.cluster.tree.topic_sync import TopicSync
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.matching.filters import Filter
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire import peering
from pubsub_udp.wire.control import TRACE_TOPIC, Code, Command, Subscribe
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.peering import Claim, Fact, Offer, RemoteSubscription, TopicUpdate
from pubsub_udp.wire.topic_state import TopicState


class TreeCluster(Federation):
    def __init__(
        self,
        facilities: Facilities,
        sessions: Sessions,
        links: LinkManager,
        facts: dict[str, bytes],
        random: Random,
        now: float,
    ) -> None:
        """`facts` are those that the store held at the start."""
        super().__init__(exchange := facilities.exchange)
        settings, own = exchange.settings, links.own.instance
        model = MODELS[settings.routing](settings.covering, exchange.trace)
        router = self.router = Router(peering.Links(own, 0, settings.name, settings.rendezvous), model, self)
        self.links = links
        self.neighbours = Neighbours()
        self._sessions = sessions
        self._arrivals = LocalDelivery(exchange)
        self._incarnations = Incarnations(own, exchange, facts, self._arrivals, self.neighbours, now)
        self.forwarding = Forwarding(
            router, exchange, self._arrivals, self.neighbours.at, self._incarnations.unnoticed
        )
        self.outbox = Outbox(router, self.forwarding, exchange, self._incarnations)
        self._calls = RemoteCalls(router, facilities.commands, sessions.evict, self.neighbours.at)
        self._recall = HistoryQueries(router, exchange, self.neighbours.at, random)
        self._catalog = TopicSync(router, exchange)
        self._roster = ClientRoutes(router, sessions, exchange.advertisements)
        self.link_owner = Reception(
            self.neighbours, router, self.forwarding, self._calls, self._recall, self._incarnations
        )

    @property
    def is_alone(self) -> bool:
        """Then nothing need be kept for others, or asked of them."""
        outbox = self.outbox
        return (
            not self.neighbours.by_link
            and self.router.is_ready
            and outbox.is_empty
            and not outbox.absences.are_awaited
        )

    @property
    def has_work(self) -> bool:
        return self.router.has_work or self.outbox.has_work

    @property
    def is_linked(self) -> bool:
        """Whether each peer that it calls is part of its network, or known not to be there."""
        edges = self.router.tree.edges
        return self.router.is_ready and all(
            dial.link.connection.id in edges if dial.link else dial.problem or dial.is_self
            for dial in self.links.dials
        )

    @property
    def is_drained(self) -> bool:
        return self.outbox.is_drained and self.router.is_ready

    def is_whole(self, names: Collection[str]) -> bool:
        """Whether it consists of these brokers, and is at rest."""
        return len(self.router.tree.brokers) == len(names) and self.router.is_settled

    def deadline(self) -> float:
        return NEVER

    def leave(self) -> None:
        self.router.announce(leaving=True)

    def advance(self, now: float) -> None:
        if self.router.has_work:
            self.router.advance(now)
        if self.outbox.has_work:
            self.outbox.advance(now)

    def review(self, now: float) -> None:
        self.outbox.review(now)
        self.router.topology.forget_unreachable(now)
        if brokers := self._incarnations.give_up(now):
            self.outbox.give_up(brokers)

    def tidy(self, now: float) -> None:
        for neighbour in self.neighbours.by_link.values():
            neighbour.retire_idle_lanes(now)

    def add_rows(self, status: dict[str, Any]) -> None:
        add_network_rows(status, self)

    # The broker's own parts, as `Federation`.

    def on_presence(self, member: Member, is_away: bool | None) -> None:
        self._roster.on_presence(member, is_away)

    def on_subscription(self, client: str, pattern: str, where: Filter, present: bool) -> None:
        if pattern != TRACE_TOPIC:
            self._say(RemoteSubscription(pattern, str(where), client), present)

    def on_advertisement(
        self, member: Member, topic: str, advertisement: Advertisement, present: bool
    ) -> None:
        for supply in self.outbox.supplies(topic, advertisement.filters):
            (self.outbox.advertise if present else self.router.release)(supply)
        if advertisement.strength is not None:
            self._say(Claim(topic, member.name, advertisement.strength), present)

    def on_offer(self, member: Member, command: str, present: bool) -> None:
        self._say(Offer(command, member.name), present)

    def on_topic(self, name: str, history: int | None, state: TopicState) -> None:
        self._catalog.on_own_change(name, history, state)

    def when_settled(self, then: Then, now: float) -> None:
        if self.is_alone:
            then(now)
        else:
            self.router.when_settled(then)

    def may_be_wanted(self, topic: str) -> bool:
        return not self.is_alone and (not self.router.is_ready or self.router.model.may_be_wanted(topic))

    def on_returning_client(self, now: float) -> None:
        self._incarnations.note_returning_client(now)

    def objection_to_client(self, rts: Rts, key_name: str) -> Code:
        return self._roster.objection(rts, key_name)

    def objection_to_batch(self, topic: str, recipient: str | None) -> Answer | None:
        if recipient is not None and (self.is_alone or recipient in self._sessions.by_name):
            return super().objection_to_batch(topic, recipient)
        return self._exchange.limits.refusal("total_queue_bytes", self.outbox.bytes)

    def route(
        self, topic: Topic, batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> bool:
        if not self._incarnations.has_published and not topic.name.startswith("$"):
            self._incarnations.note_first_message(now)
        if self.is_alone:
            return False
        recipient = batch.head.handling.recipient
        if recipient is None or recipient in self._sessions.by_name:
            self._arrivals.deliver(topic, batch, self.router.tree.own, receipt, now)
        if recipient not in self._sessions.by_name:
            supplies = self.outbox.supplies(topic.name, advertised) if recipient is None else []
            for supply in supplies if receipt is None else ():
                self.outbox.linger(supply, now)
            self.outbox.put(topic.name, batch, supplies, receipt, now)
        return True

    def repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        recipient = batch.head.handling.recipient
        if recipient is None or self.is_alone or recipient in self._sessions.by_name:
            self.outbox.wait_for_earlier(topic, receipt, now)
        else:
            self.outbox.put(topic, batch, (), receipt, now)  # only its recipient's broker knows its fate

    def recall(self, subscription: Subscription, request: Subscribe, now: float) -> bool:
        if has_others := bool(self.neighbours.by_link):
            self._recall.start(subscription, request, now)
        return has_others

    def when_standing(self, subscription: Subscription, then: Then, now: float) -> None:
        if not self._recall.postpone(subscription, then):
            self.when_settled(then, now)

    def call(self, caller: Member, command: Command, request: OpenRequest, now: float) -> None:
        self._calls.ask(caller.name, command, request, now)

    # The router, as its `Listener`.

    def on_epoch(self, before: Tree, joined: list[Hop], now: float) -> None:
        for neighbour in self.neighbours.by_link.values():
            neighbour.abandon_epoch(now)
        self._catalog.on_epoch(joined)
        self._incarnations.on_epoch(before, self.router.tree, now)
        self.outbox.on_epoch(before, now)
        self._recall.on_epoch()

    def on_ready(self, now: float) -> None:
        self._incarnations.on_ready(self.router.tree)
        self._catalog.on_ready()
        self._roster.act_on_changes(now)

    def on_topic_news(self, news: TopicUpdate, hop: Hop) -> None:
        self._catalog.on_news(news, hop)

    def _say(self, fact: Fact, present: bool) -> None:
        (self.router.hold if present else self.router.release)(fact)
