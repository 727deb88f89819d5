"""Joins one broker's exchange, sessions and links to the network."""

from collections import Counter
from collections.abc import Collection, Sequence
from random import Random
from typing import Any, Final

from pubsub_udp.broker.advertisements import Advertisement
from pubsub_udp.broker.answer import Answer
from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.exchange import Topic
from pubsub_udp.broker.federation import Reply
from pubsub_udp.broker.link import Link
from pubsub_udp.broker.links import Links
from pubsub_udp.broker.member import Member
from pubsub_udp.broker.network.arrivals import Arrivals
from pubsub_udp.broker.network.calls import Calls
from pubsub_udp.broker.network.catalog import Catalog
from pubsub_udp.broker.network.forwarding import Forwarding
from pubsub_udp.broker.network.neighbour import Neighbour
from pubsub_udp.broker.network.newcomers import Newcomers
from pubsub_udp.broker.network.outbox import Outbox
from pubsub_udp.broker.network.recall import Recall
from pubsub_udp.broker.network.roster import Roster
from pubsub_udp.broker.network.tables import add_network_rows
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.requests import Facilities
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument, MalformedPacket
from pubsub_udp.matching.filters import EVERYTHING, Filter
from pubsub_udp.routing.convergence import Then
from pubsub_udp.routing.hop import Hop
from pubsub_udp.routing.router import MODELS, Router
from pubsub_udp.routing.topology import Tree
from pubsub_udp.transport.node import NEVER
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire import peering
from pubsub_udp.wire.control import TRACE_TOPIC, Code, Command, Subscribe, decode_outcome
from pubsub_udp.wire.handshake import Rts
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.peering import Claim, Fact, Line, Offer, Supply, TopicNews

REMEMBERED_PEERS: Final = 1000


class Network:
    def __init__(self, facilities: Facilities, sessions: Sessions, links: Links, random: Random) -> None:
        exchange = self._exchange = facilities.exchange
        settings, own = exchange.settings, links.own.instance
        model = MODELS[settings.routing](settings.covering, exchange.trace)
        router = self.router = Router(peering.Links(own, 0, settings.name, settings.rendezvous), model, self)
        self.links = links
        self.link_owner = self
        self.sent: dict[str, Counter[str]] = {}  # by peer
        self._sessions = sessions
        self._neighbours: dict[int, Neighbour] = {}  # by link
        self._arrivals = Arrivals(exchange)
        self.forwarding = Forwarding(router, exchange, self._arrivals, self._neighbour)
        self.outbox = Outbox(router, self.forwarding, settings)
        self._newcomers = Newcomers(exchange)
        self._calls = Calls(router, facilities.commands, sessions.evict, self._neighbour)
        self._recall = Recall(router, exchange, self._neighbour, random)
        self._catalog = Catalog(router, exchange)
        self._roster = Roster(router, sessions, exchange.advertisements)

    @property
    def is_alone(self) -> bool:
        """Then nothing need be kept for others, or asked of them."""
        outbox = self.outbox
        return (
            not self._neighbours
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
        return self.outbox.is_empty and self.router.is_ready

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
        if self.outbox.absences.are_awaited:
            names = {state.name for state in self.router.tree.brokers.values()}
            tree, grace = self.router.tree, self._exchange.settings.grace
            for broker in self.outbox.absences.give_up(now, grace, names, tree.brokers):
                self._arrivals.give_up_on(broker, self._may_have_gone_on_alone(broker))

    def _may_have_gone_on_alone(self, broker: int) -> bool:
        """Then its clients may have published on any topic, and it may have confirmed that."""
        is_dead = any(broker in state.dead for state in self.router.tree.brokers.values())
        return broker in self.router.directory.hosts and not is_dead

    def tidy(self, now: float) -> None:
        hosts, tree = self.router.directory.hosts, self.router.tree
        hosts &= {each for each in hosts if each in tree.brokers or self.outbox.absences.awaits(each)}
        for neighbour in self._neighbours.values():
            neighbour.retire_idle_lanes(now)

    def add_rows(self, status: dict[str, Any]) -> None:
        add_network_rows(status, self)

    # The broker's own parts, as `Federation`.

    def on_presence(self, member: Member, is_away: bool | None) -> None:
        self._roster.on_presence(member, is_away)

    def on_subscription(self, client: str, pattern: str, where: Filter, present: bool) -> None:
        if pattern != TRACE_TOPIC:
            self._say(Line(pattern, str(where), client), present)

    def on_advertisement(
        self, member: Member, topic: str, advertisement: Advertisement, present: bool
    ) -> None:
        for supply in self._supplies(topic, advertisement.filters):
            (self.outbox.advertise if present else self.router.release)(supply)
        if advertisement.strength is not None:
            self._say(Claim(topic, member.name, advertisement.strength), present)

    def on_offer(self, member: Member, command: str, present: bool) -> None:
        self._say(Offer(command, member.name), present)

    def on_topic(self, name: str, history: int | None, present: bool) -> None:
        self._catalog.on_own_change(name, history, present)

    def when_settled(self, then: Then, now: float) -> None:
        if self.is_alone:
            then(now)
        else:
            self.router.when_settled(then)

    def when_rivals_are_known(self, then: Then, now: float) -> None:
        self.when_settled(then, now)

    def owns(self, key: str) -> bool:
        return True

    def obstacle(self, topic: str | None) -> str | None:
        return None

    def obstacle_to_members(self, epoch: int | None) -> str | None:
        return None

    def may_be_wanted(self, topic: str) -> bool:
        return not self.is_alone and (not self.router.is_ready or self.router.model.may_be_wanted(topic))

    def objection_to_client(self, rts: Rts, key_name: str) -> Code:
        return self._roster.objection(rts, key_name)

    def objection_to_batch(self, topic: str, recipient: str | None) -> Answer | None:
        if recipient is not None and (self.is_alone or recipient in self._sessions.by_name):
            return None if self._exchange.is_subscribed(recipient, topic) else (Code.NO_SUCH_CLIENT, "")
        return self._exchange.limits.refusal("total_queue_bytes", self.outbox.bytes)

    def publish(
        self, topic: Topic, batch: Batch, advertised: Sequence[Filter], receipt: Receipt | None, now: float
    ) -> None:
        if self.is_alone:
            if not self._exchange.deliver(topic, batch, now, receipt):
                self._exchange.note("dropped", topic.name, batch, why="no subscription matches")
            return
        recipient = batch.head.handling.recipient
        if recipient is None or recipient in self._sessions.by_name:
            self._arrivals.deliver(topic, batch, self.router.tree.own, receipt, now)
        if recipient not in self._sessions.by_name:
            supplies = self._supplies(topic.name, advertised) if recipient is None else []
            for supply in supplies if receipt is None else ():
                self.outbox.linger(supply, now)
            self.outbox.put(topic.name, batch, supplies, receipt, now)

    def repeat(self, topic: str, batch: Batch, receipt: Receipt, now: float) -> None:
        recipient = batch.head.handling.recipient
        if recipient is None or self.is_alone or recipient in self._sessions.by_name:
            self.outbox.wait_for_earlier(topic, receipt, now)
        else:
            self.outbox.put(topic, batch, (), receipt, now)  # only its recipient's broker knows its fate

    def forget_stream(self, stream: int) -> None:
        self._exchange.cursors.forget(stream)

    def recall(self, subscription: Subscription, request: Subscribe, now: float) -> None:
        if self._neighbours:
            self._recall.start(subscription, request, now)
        else:
            steps = self._exchange.recall(
                subscription, request.history, request.standing_us, request.cursors, now
            )
            self._exchange.send_recalled(subscription, steps)

    def when_standing(self, subscription: Subscription, then: Then, now: float) -> None:
        if not self._recall.postpone(subscription, then):
            self.when_settled(then, now)

    def call(self, caller: Member, command: Command, reply: Reply, now: float) -> None:
        self._calls.ask(caller.name, command, reply, now)

    # The links, as `LinkOwner`.

    def is_name_taken(self, name: str, broker: int, now: float) -> bool:
        self.router.follow_news(now)
        return any(each.name == name and each.broker != broker for each in self.router.tree.brokers.values())

    def on_link_up(self, link: Link, now: float) -> None:
        self.sent[link.name] = self.sent.pop(link.name, Counter())
        neighbour = self._neighbours[link.connection.id] = Neighbour(link, self.sent[link.name])
        if len(self.sent) > len(self._neighbours) + REMEMBERED_PEERS:
            names = {each.name for each in self.links.up}
            del self.sent[next(name for name in self.sent if name not in names)]
        self.router.add_hop(neighbour.hop, now)

    def on_link_down(self, link: Link, now: float) -> None:
        hop = self._neighbours.pop(link.connection.id).hop
        self.router.remove_hop(hop, link.has_died(now))
        self.router.follow_news(now)
        self._calls.on_link_down(hop, now)

    def on_record(self, link: Link, incoming: Incoming, now: float) -> None:
        try:
            self._take_record(self._neighbours[link.connection.id], incoming, now)
        except MalformedPacket as error:
            # Updates are settled and batches confirmed by count, so skipping one would stall all after it.
            link.connection.close(Code.PROTOCOL_VIOLATION, now, str(error)[:200])
            raise
        except InvalidArgument as error:
            raise MalformedPacket(str(error)) from None

    def _take_record(self, neighbour: Neighbour, incoming: Incoming, now: float) -> None:
        kind = incoming.kind
        if kind in (Kind.PUBLICATION, Kind.GAP):
            self.forwarding.receive(neighbour, incoming, now)
        elif kind == Kind.RECEIPT:
            neighbour.on_receipt(peering.decode_receipt(incoming.body), now)
        elif kind in (Kind.CREATION, Kind.END):
            neighbour.on_channel(incoming)
        elif kind == Kind.MESSAGE:
            self._calls.on_reply(decode_outcome(incoming.body), neighbour.hop, now)
        elif codec := peering.CODECS.get(kind):
            self._on_control(codec.decode(incoming.body), neighbour, incoming.born, now)

    # The router, as its `Listener`.

    def on_epoch(self, before: Tree, joined: list[Hop], now: float) -> None:
        for neighbour in self._neighbours.values():
            neighbour.abandon_epoch(now)
        self._catalog.tell_all(joined)
        if recent := self._newcomers.on_epoch(before, self.router.tree, self.outbox.absences, now):
            topics = dict.fromkeys(topic for topic, _ in recent.batches)
            supplies = [each for topic in topics for each in self._supplies(topic, [EVERYTHING])]
            self.outbox.offer_recent(recent, supplies)
        self.outbox.on_epoch(before, now)
        self._recall.on_epoch()

    def on_ready(self, now: float) -> None:
        self._roster.act_on_changes(now)

    def on_topic_news(self, news: TopicNews, hop: Hop) -> None:
        self._catalog.on_news(news, hop)

    def _on_control(self, control: Any, neighbour: Neighbour, born: float, now: float) -> None:
        if isinstance(control, peering.Call):
            self._calls.on_call(control, neighbour, now)
        elif isinstance(control, peering.Query):
            self.router.follow_news(now)
            self._recall.on_query(control, neighbour, now)
        elif isinstance(control, peering.Answer):
            self._recall.on_answer(control, neighbour.hop, born, now)
        else:
            self.router.receive(control, neighbour.hop, now)

    def _neighbour(self, hop: Hop) -> Neighbour:
        return self._neighbours[hop.link]

    def _say(self, fact: Fact, present: bool) -> None:
        (self.router.hold if present else self.router.release)(fact)

    def _supplies(self, topic: str, filters: Sequence[Filter]) -> list[Supply]:
        if not self.router.model.needs_advertisements or topic.startswith("$"):
            return []
        return [Supply(topic, str(where)) for where in filters]
