"""Carries out one client's requests, and keeps the subscriptions that they make."""

import json

from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import check_pattern, check_topic, has_wildcard
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Log
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import (
    DROP_TOPIC,
    LIST_TOPICS,
    REQUEST_CODECS,
    Code,
    Command,
    Creation,
    Outcome,
    Overflow,
    Request,
    Subscribe,
    Unsubscribe,
)
from pubsub_udp.wire.header import MAX_MESSAGE


class Requests:
    def __init__(self, client: str, exchange: Exchange, log: Log) -> None:
        self.subscriptions: dict[int, Subscription] = {}
        self._client = client
        self._exchange = exchange
        self._log = log

    def handle(self, incoming: Incoming, peer: Peer, now: float) -> Outcome | None:
        """None for a type that this release does not know."""
        codec = REQUEST_CODECS.get(incoming.kind)
        if codec is None:
            return None
        request = codec.decode(incoming.body)
        try:
            code, text = self._carry_out(request, peer, now)
        except InvalidArgument as error:
            code, text = Code.INVALID, str(error)
        return Outcome(request.request, code, text)

    def _carry_out(self, request: Request, peer: Peer, now: float) -> tuple[Code, str]:
        match request:
            case Creation(name=name):
                check_topic(name)
                return self._exchange.create(name), ""
            case Subscribe():
                return self._subscribe(request, peer, now)
            case Unsubscribe(subscription=number):
                if number not in self.subscriptions:
                    return Code.NOT_SUBSCRIBED, ""
                self._exchange.unsubscribe(self.subscriptions.pop(number), now)
                return Code.OK, ""
            case Command():
                return self._run_command(request)

    def _subscribe(self, request: Subscribe, peer: Peer, now: float) -> tuple[Code, str]:
        exchange = self._exchange
        if kept := self.subscriptions.get(request.subscription):
            kept.attach(peer)
            return Code.OK, ""
        if len(self.subscriptions) >= exchange.settings.max_subscriptions:
            return Code.LIMIT, f"a client may have {exchange.settings.max_subscriptions} subscriptions"
        for pattern in request.patterns:
            check_pattern(pattern)
        for pattern in request.patterns:
            names_a_topic = not has_wildcard(pattern) and not pattern.startswith("$")
            # After a restart a subscriber may be back before whoever creates its topic.
            if names_a_topic and (code := exchange.use(pattern)) != Code.OK and not request.standing_us:
                return code, pattern
        may_wait = request.overflow == Overflow.WAIT
        subscription = Subscription(
            self._client, request.subscription, request.patterns, may_wait, exchange.backlog, self._log
        )
        self.subscriptions[request.subscription] = subscription
        subscription.attach(peer)
        exchange.subscribe(subscription)
        if request.standing_us:
            exchange.replay(subscription, now - request.standing_us / 1e6, request.cursors, now)
        return Code.OK, ""

    def _run_command(self, command: Command) -> tuple[Code, str]:
        if command.name == DROP_TOPIC:
            return self._exchange.drop(command.argument.decode(errors="replace")), ""
        if command.name != LIST_TOPICS:
            return Code.UNSUPPORTED, f"there is no command {command.name!r}"
        listing = json.dumps(sorted(self._exchange.topics), ensure_ascii=False)
        if len(listing.encode()) > MAX_MESSAGE:
            return Code.LIMIT, "the list of topics is over 16 MiB"
        return Code.OK, listing
