"""Carries out a SUBSCRIPTION: a new one, or one that its client asks for again."""

from functools import partial
from typing import Final

from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import check_name, check_pattern, spans_owners
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Log
from pubsub_udp.wire.control import Code, Subscribe
from pubsub_udp.wire.topic_state import TopicState

NO_STORE: Final = "it has no durable subscriptions; start it with --store DIR, or in a ring"


def named_topics(request: Subscribe, exchange: Exchange) -> list[str]:
    """Those that this broker is the one for."""
    names = (each for each in request.patterns if not spans_owners(each))
    return list(filter(exchange.federation.owns, names))


def subscribe(
    request: Subscribe, member: Member, peer: Peer, exchange: Exchange, log: Log, now: float
) -> Answer:
    own, journal = exchange.subscriptions.get(member.name, {}), exchange.journal
    kept = own.get(request.subscription)
    if kept is None and (refusal := _over_a_limit(request, member, exchange)):
        return refusal
    where = _checked_filter(request)
    names = named_topics(request, exchange) if kept is None or journal else []
    with exchange.idle.holding(names):
        for name in names:
            if (
                answer := exchange.use(name, member.quota, TopicState.SUBSCRIBED)
            ) != DONE and not request.standing_us:
                return answer
    if kept:
        kept.attach(peer)
        if journal:
            journal.subscribers.confirm_places(kept, bool(request.standing_us))
        # A new durable one cannot start over as others do, and topics may have come here since it last asked.
        if request.epoch and request.durable and kept.is_recalled and not request.standing_us:
            _recall(kept, request, exchange, now)
        return DONE
    if request.durable:
        if journal is None:
            return Code.UNSUPPORTED, NO_STORE
        if objection := journal.subscribers.objection(request, where):
            return objection
        if holder := journal.subscribers.holder_of(request.durable):
            # Only a new subscription takes over, or two clients would take it from each other for ever.
            if request.standing_us or holder.client == member.name:
                return (
                    Code.INVALID,
                    f"the durable subscription {request.durable!r} is in use by {holder.client!r}",
                )
            holder.hang_up(now)
            exchange.unsubscribe(holder, now)
    subscription = Subscription(member.name, request, where, exchange.backlog, log, now)
    subscription.attach(peer)
    exchange.subscribe(subscription)
    is_tracked = journal and (journal.tracks_all or request.durable)
    is_new = (
        journal.subscribers.attach(subscription, request, member, now) if journal and is_tracked else True
    )
    if is_new and (request.history if not request.standing_us else not request.durable):
        _recall(subscription, request, exchange, now)
    return DONE


def _recall(subscription: Subscription, request: Subscribe, exchange: Exchange, now: float) -> None:
    """Starts it with the history or the replay that it asks for."""
    subscription.is_recalled = True
    if exchange.journal and not request.standing_us:
        exchange.journal.opener.tell_damaged_history(subscription, request.history)
    if exchange.federation.recall(subscription, request, now):
        return
    steps = exchange.recall(subscription, request.history, request.standing_us, request.cursors, now)
    journal, put = exchange.journal, None
    if journal and journal.tracks_all and not request.standing_us:
        put = partial(journal.subscribers.put_history, subscription)
    exchange.send_recalled(subscription, steps, put)


def _over_a_limit(request: Subscribe, member: Member, exchange: Exchange) -> Answer | None:
    refusal, patterns = exchange.limits.refusal, exchange.patterns[member.name] + len(request.patterns)
    return refusal("max_subscriptions", patterns) or refusal("max_filter_length", len(request.where))


def _checked_filter(request: Subscribe) -> Filter:
    if not request.patterns:
        raise InvalidArgument("a subscription needs a pattern")
    for pattern in request.patterns:
        check_pattern(pattern)
        if request.durable and pattern.startswith("$"):
            raise InvalidArgument(
                f"the broker does not keep {pattern!r}, so no durable subscription can have it"
            )
    if request.durable:
        check_name(request.durable, "durable subscription's name")
    return parse_filter(request.where)
