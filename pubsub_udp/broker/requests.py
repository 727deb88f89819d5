"""Carries out one client's requests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from pubsub_udp.broker.advertisements import Advertisement
from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.availability import PASSING_OBSTACLE, changes_what_is_kept, obstacle_to, only_reads
from pubsub_udp.broker.commands import Commands
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.listings import LISTINGS, Listings
from pubsub_udp.broker.open_requests import OpenRequests, Reply
from pubsub_udp.broker.permissions import denial, forbidden_part
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.subscribing import subscribe
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.cluster.tree.convergence import Then
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_command, check_topic
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import NEVER, Log
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Outcome, Request
from pubsub_udp.wire.deadlines import deadline_of


class Facilities(NamedTuple):
    """The broker's parts that requests act on."""

    exchange: Exchange
    commands: Commands
    run_own_command: Callable[[Command, Member, float], Answer]
    listings: Listings
    log: Log


class Requests:
    def __init__(self, member: Member, facilities: Facilities) -> None:
        self._will: control.Will | None = None
        self.open = OpenRequests()
        self._member = member
        self._exchange, self._commands, self._run_own_command, self._listings, self._log = facilities

    @property
    def will(self) -> control.Will | None:
        return self._will

    @will.setter
    def will(self, will: control.Will | None) -> None:
        """A will holds its topic, so that there is room for it when it is published."""
        if will:
            self._exchange.idle.hold(will.topic)
        if self._will:
            self._exchange.idle.release(self._will.topic)
        self._will = will

    @property
    def subscriptions(self) -> dict[int, Subscription]:
        return self._exchange.subscriptions.get(self._member.name, {})

    def handle(self, request: Request, peer: Peer, born: float, now: float) -> None:
        reply, deadline = partial(self._reply, peer, request.request), NEVER
        if isinstance(request, Command):
            if request.name == control.CANCEL:
                self.open.cancel(request.request, now)
                return
            if now >= (deadline := deadline_of(request.ttl_us, born)):
                return  # its caller has given up, and reads no answer
        if refusal := self._refusal(request):
            reply(refusal, now)
        elif isinstance(request, Command) and request.name in LISTINGS:
            self._listings.ask(request.name, self._member, peer, reply, now)
        elif isinstance(request, Command) and not request.name.startswith("$"):
            opened = self.open.add(request.request, reply, deadline)
            if not self._commands.call(self._member.name, request, opened, now):
                self._exchange.federation.call(self._member, request, opened, now)
        else:
            outcome = self._outcome(request, peer, now)
            if isinstance(request, Command) and outcome.code == Code.NO_SUCH_CLIENT:
                opened = self.open.add(request.request, reply, deadline)  # it may be at another broker
                self._exchange.federation.call(self._member, request, opened, now)
            else:
                self._reply_when_due(request, outcome, reply, now)

    def _refusal(self, request: Request) -> Outcome | None:
        if (key := self._member.key) and (wish := forbidden_part(request, key, self._exchange.journal)):
            return Outcome(0, Code.DENIED, denial(key, wish).encode())
        if obstacle := obstacle_to(request, self._exchange):
            return Outcome(0, Code.UNAVAILABLE, obstacle.encode())
        return None

    def _outcome(self, request: Request, peer: Peer, now: float) -> Outcome:
        try:
            code, text = self._carry_out(request, peer, now)
        except InvalidArgument as error:
            code, text = Code.INVALID, str(error)
        return Outcome(0, code, text.encode())

    def _reply_when_due(self, request: Request, outcome: Outcome, reply: Reply, now: float) -> None:
        """A change is confirmed once it holds at the other brokers, and then once it is kept."""
        federation, is_kept = self._exchange.federation, changes_what_is_kept(request)
        tell: Then = partial(reply, outcome)
        if is_kept:
            tell = partial(self._exchange.when_kept, partial(self._reply_if_kept, request, reply, outcome))
        match request:
            case Command() if not is_kept and request.name != control.EVICT:  # it has changed nothing
                tell(now)
            case control.Subscribe() if outcome.code == Code.OK:
                subscription = self.subscriptions[request.subscription]
                if self._exchange.journal and not request.standing_us:  # history moves its places
                    tell = partial(subscription.when_live, tell)
                federation.when_standing(subscription, tell, now)
            case control.Advertise(has_strength=True):
                federation.when_rivals_are_known(tell, now)
            case _:
                federation.when_settled(tell, now)

    def _reply_if_kept(self, request: Request, reply: Reply, outcome: Outcome, code: int, now: float) -> None:
        exchange = self._exchange
        if code != Code.OK and not only_reads(request, exchange):
            # Its client asks again, and has to know that it may then meet its own creation or removal.
            if outcome.code == Code.OK and isinstance(request, control.Creation | Command):
                code = Code.FAILED
            obstacle = exchange.obstacle(None) or exchange.obstacle_to_bookkeeping(None)
            outcome = Outcome(0, code, (obstacle or PASSING_OBSTACLE).encode())
        reply(outcome, now)

    def _reply(self, peer: Peer, request: int, outcome: Outcome, now: float) -> None:
        if self._member.peer is peer:  # else the client has asked again, or has taken it for failed
            self._member.tell(outcome._replace(request=request), now)

    def _carry_out(self, request: Request, peer: Peer, now: float) -> Answer:
        match request:
            case control.Creation():
                return self._create(request)
            case control.Subscribe():
                return subscribe(request, self._member, peer, self._exchange, self._log, now)
            case control.Unsubscribe(subscription=number):
                if number not in self.subscriptions:
                    return Code.NOT_SUBSCRIBED, ""
                self._exchange.unsubscribe(self.subscriptions[number], now)
                return DONE
            case control.Advertise():
                return self._advertise(request)
            case control.Service():
                return self._serve(request)
            case control.Will():
                return self._keep_will(request)
            case control.Consumed():
                if self._exchange.journal:
                    self._exchange.journal.subscribers.consume(request)
                return DONE
            case Command():
                return self._run_own_command(request, self._member, now)

    def _use(self, topic: str) -> Answer:
        code, text = self._exchange.use(topic, self._member.quota)
        # After a restart a client may be back before whoever creates its topic.
        return DONE if code == Code.NO_SUCH_TOPIC and self._member.is_returning else (code, text)

    def _create(self, request: control.Creation) -> Answer:
        check_topic(request.name)
        if request.history == control.DEFAULT_HISTORY:
            return self._exchange.create(request.name, None, self._member.quota)
        if request.history > control.MAX_HISTORY:
            return Code.LIMIT, f"a topic keeps at most {control.MAX_HISTORY} messages"
        return self._exchange.create(request.name, request.history, self._member.quota)

    def _advertise(self, request: control.Advertise) -> Answer:
        check_topic(request.topic)
        if not request.filters:
            self._exchange.advertisements.withdraw(self._member, request.topic)
            return DONE
        standing = self._exchange.advertisements.by_member.get(self._member, {})
        limits, count = self._exchange.limits, len(standing) + (request.topic not in standing)
        if refusal := limits.refusal("max_advertisements", count):
            return refusal
        if refusal := limits.refusal("max_filter_length", max(map(len, request.filters))):
            return refusal
        filters = [parse_filter(text) for text in request.filters]
        if (answer := self._use(request.topic)) == DONE:
            advertisement = Advertisement(filters, request.strength if request.has_strength else None)
            self._exchange.advertisements.put(self._member, request.topic, advertisement)
        return answer

    def _serve(self, request: control.Service) -> Answer:
        check_command(request.name)
        limits, served = self._exchange.limits, self._commands.served_by(self._member)
        if not request.offered:
            self._commands.withdraw(self._member, request.name)
        elif refusal := limits.refusal("max_commands", len(served) + (request.name not in served)):
            return refusal
        else:
            self._commands.offer(self._member, request.name)
        return DONE

    def _keep_will(self, will: control.Will) -> Answer:
        check_topic(will.topic)
        if len(will.payload) > control.MAX_WILL:
            return Code.LIMIT, "a last will has at most 64 KiB"
        if (answer := self._use(will.topic)) == DONE:
            self.will = will
        return answer
