"""Carries out a request to subscribe, which may also resume a subscription after a reconnection."""

from functools import partial

from pubsub_udp.broker.availability import owned_topics
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.groups.names import is_derived_id
from pubsub_udp.broker.log.offsets import NO_STORE
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import SHARE_PREFIX, check_name, check_pattern
from pubsub_udp.wire.control import Code, GapNotice, GapReason, SendRetained, Subscribe
from pubsub_udp.wire.topic_state import TopicState


def subscribe(
    core: BrokerCore, session: Session, request: Subscribe, now: float, is_source: bool = False
) -> Answer:
    """Subscribe a client, or with `is_source` a group."""
    is_resuming = request.standing_us > 0  # The client has had the subscription before, here or elsewhere.
    existing = core.subscriptions.of(session).get(request.subscription)
    if existing is None and (refusal := over_a_limit(core, session, request)):
        return refusal
    where = checked_filter(request)
    if not is_source and (is_derived_id(request.durable) or (existing and existing.is_member)):
        return Code.INVALID, "that subscription is a group's"
    if is_source:
        request = request._replace(retained=None)
    if request.retained and request.starts_in_the_past:
        return Code.INVALID, "retained excludes history and since, which could give a message twice"
    wants_retained_again = request.retained == SendRetained.ALWAYS and not is_resuming
    if request.since_us is not None and not is_resuming and not core.log.is_persistent:
        return (
            Code.UNSUPPORTED,
            "it keeps no past messages; start it with --keep, such as --keep 7d --store DIR",
        )
    names = owned_topics(request, core) if existing is None or core.log.is_persistent else []
    with core.topics.idle.holding(names):
        for name in names:
            answer = core.topics.use(name, session.quota, TopicState.SUBSCRIBED)
            if answer != DONE and not is_resuming:
                return answer
    if existing:
        existing.attach()
        existing.overflow = request.overflow
        core.log.offsets.ensure_offsets(existing, is_resuming)
        core.log.offsets.set_expiry(existing, request.expiry_s)
        # If the ring changes while a durable subscription is being made, its client asks again for the same
        # one. It then needs the history of the topics that have moved here meanwhile.
        asks_again = (
            bool(request.epoch and request.durable) and existing.began_in_the_past and not is_resuming
        )
        if asks_again and (request.starts_in_the_past or request.retained):
            _begin_in_the_past(core, existing, request, now)
        elif wants_retained_again:
            _send_retained(core, existing, request, now)
        return DONE
    if request.durable and not (core.log.outlives_the_broker or is_derived_id(request.durable)):
        return Code.UNSUPPORTED, NO_STORE
    if request.durable and (refusal := _take_over(core, session, request, where, now)):
        return refusal
    if not core.log.is_persistent:  # Its client has come from a broker that had a log.
        request = request._replace(since_us=None)
    subscription = core.subscriptions.add(session, request, where, now)
    is_new = core.log.offsets.attach(subscription, request, now)
    needs_replay = is_resuming and not request.durable
    if is_new and (needs_replay or ((request.starts_in_the_past or request.retained) and not is_resuming)):
        _begin_in_the_past(core, subscription, request, now)
    elif wants_retained_again:
        _send_retained(core, subscription, request, now)
    return DONE


def in_use(durable: str, user: str) -> str:
    cure = "to share it, give all its clients the same --group (group=)"
    return f"the durable subscription {durable!r} is in use by {user}; {cure}"


def _take_over(
    core: BrokerCore, session: Session, request: Subscribe, where: Filter, now: float
) -> Answer | None:
    """Free a durable subscription for this client, or return why it cannot have it."""
    if refusal := core.log.offsets.refusal(request, where):
        return refusal
    if not request.standing_us:
        core.groups.release_durable(request.durable, takes_over=True, now=now)
    if holder := core.log.offsets.holder_of(request.durable):
        # Only a new subscription takes over, or two clients would take it from each other for ever.
        # A holder without a connection could not be told that it has lost the subscription.
        cannot_be_told = holder.sink is not None and holder.session.connection is None
        if request.standing_us or holder.client == session.name or cannot_be_told:
            group = core.groups.by_id.get(request.durable)
            user = f"the group {group.name!r}" if group and group.name else repr(holder.client)
            return Code.INVALID, in_use(request.durable, user)
        if holder.sink:  # Its client then asks again, and hears why it cannot have it.
            holder.session.close(Code.UNAVAILABLE, now)
        core.subscriptions.remove(holder, now)
    return None


def _begin_in_the_past(core: BrokerCore, subscription: Subscription, request: Subscribe, now: float) -> None:
    """Start the subscription with the past that it asks for, or with a replay of what it has missed."""
    subscription.began_in_the_past, log = True, core.log
    if request.retained and not request.standing_us:
        _send_retained(core, subscription, request, now)
        return
    if request.since_us is not None and not request.standing_us:
        # No log has the broker's own topics, and only one that keeps all has other brokers' messages.
        is_whole = log.has_every_message or core.context.settings.keep
        if unkept := [each for each in request.patterns if each.startswith("$") or not is_whole]:
            subscription.report_gap(unkept[0], GapNotice(GapReason.RETENTION))
        log.offsets.start_from(subscription, now - request.since_us / 1e6, now)
        return
    if not request.standing_us:
        log.offsets.report_damaged_history(subscription, request.history)
    if not core.context.forwarder.fetch_past(subscription, request, now):
        search = log.search(subscription.selector, request.history, request.standing_us, request.cursors, now)
        is_logged = log.has_every_message and not request.standing_us
        put = partial(log.offsets.put_history, subscription) if is_logged else None
        core.subscriptions.send_past(subscription, search, put)


def _send_retained(core: BrokerCore, subscription: Subscription, request: Subscribe, now: float) -> None:
    """Give the subscription its topics' retained messages, once any earlier search for it has ended."""
    if subscription.awaits_history:
        subscription.when_live(partial(_send_retained, core, subscription, request), now)
    elif not core.context.forwarder.fetch_past(subscription, request, now):
        search = core.log.retained.search(subscription.selector, now, for_peer=False)
        owns = core.context.placement.owns
        owned = ((work, found if found and owns(found[0]) else None) for work, found in search)
        core.subscriptions.send_retained(subscription, owned)


def over_a_limit(core: BrokerCore, session: Session, request: Subscribe) -> Answer | None:
    refusal, count = core.context.limits.refusal, core.subscriptions.pattern_counts[session]
    too_many = refusal("max_subscriptions", count + len(request.patterns))
    return too_many or refusal("max_filter_length", len(request.where))


def checked_filter(request: Subscribe) -> Filter:
    if not request.patterns:
        raise InvalidArgument("a subscription needs a pattern")
    for pattern in request.patterns:
        check_pattern(pattern)
        if pattern.startswith(SHARE_PREFIX):  # A client that knows groups has taken the prefix off.
            raise InvalidArgument(f"{pattern!r} names a group, which this client cannot join; upgrade it")
        if request.durable and pattern.startswith("$"):
            raise InvalidArgument(
                f"the broker does not keep {pattern!r}, so no durable subscription can have it"
            )
    if request.durable:
        check_name(request.durable, "durable subscription's name")
    return parse_filter(request.where)
