"""Carries out a client's requests, which are all that it can ask apart from publishing.

Each request is checked against the client's key and against the broker's present state, and then carried
out. A change is confirmed only once it holds at the other brokers and is safely kept.
"""

from functools import partial
from math import inf

from pubsub_udp.broker.admin import LISTINGS, make_listing, run_admin_command
from pubsub_udp.broker.advertisements import Advertisement
from pubsub_udp.broker.availability import (
    BRIEF_OUTAGE,
    changes_the_log,
    may_reply_before_stored,
    unavailable_reason,
)
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.join_request import add_membership, join_here
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.open_requests import Reply
from pubsub_udp.broker.permissions import denial, forbidden_action, session_pattern_denial
from pubsub_udp.broker.receipt import DONE, Answer, Then
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import session_topic
from pubsub_udp.broker.subscribe_request import subscribe
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_command, check_topic
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Outcome, Request


def submit(
    core: BrokerCore, session: Session, request: Request, reply: Reply, now: float, deadline: float = inf
) -> None:
    """Carry out the request, and call `reply` once, now or later. Its caller waits until `deadline`."""
    if refusal := _refusal(core, session, request):
        reply(Outcome(0, refusal[0], refusal[1].encode()), now)
    elif isinstance(request, Command) and request.name in LISTINGS:
        core.listings.ask(session, partial(make_listing, core, request.name, session), reply, now)
    elif isinstance(request, Command) and request.name == control.READ_SESSION:
        reply(_session_record(core, session, now), now)
    elif isinstance(request, Command) and not request.name.startswith("$"):
        opened = session.open_requests.add(request.request, reply, deadline)
        if core.commands.call(session.name, request, opened, now):
            return
        if core.context.placement.awaits_clients:  # Its server may be on its way here.
            opened.reply(Outcome(0, Code.UNAVAILABLE, b"the ring is changing"), now)
        else:
            core.context.forwarder.call(session.name, request, opened, now)
    elif isinstance(request, control.Join):
        _join(core, session, request, reply, now)
    else:
        try:
            code, text = _carry_out(core, session, request, now)
        except InvalidArgument as error:
            code, text = Code.INVALID, str(error)
        if isinstance(request, Command) and code == Code.NO_SUCH_CLIENT:  # It may be at another broker.
            opened = session.open_requests.add(request.request, reply, deadline)
            core.context.forwarder.call(session.name, request, opened, now)
        else:
            _reply_when_due(core, session, request, Outcome(0, code, text.encode()), reply, now)


def _refusal(core: BrokerCore, session: Session, request: Request) -> Answer | None:
    if refusal := denial(core.context, session, lambda key: forbidden_action(request, key, core.log)):
        return refusal
    if refusal := session_pattern_denial(request):
        return refusal
    if core.log.is_replicated and session.connection is None:
        return Code.UNSUPPORTED, "this broker is in a ring, and has only a share of the topics"
    return (Code.UNAVAILABLE, reason) if (reason := unavailable_reason(request, core)) else None


def _session_record(core: BrokerCore, session: Session, now: float) -> Outcome:
    """Answer a ring's client that asks for the record of its MQTT session."""
    topic = session_topic(session.key_name, session.name)
    if reason := core.unavailable_reason(topic):
        return Outcome(0, Code.UNAVAILABLE, reason.encode())
    kept = core.log.retained.get(topic, now)
    return Outcome(0, Code.OK, kept.body if kept else b"")


def _join(core: BrokerCore, session: Session, join: control.Join, reply: Reply, now: float) -> None:
    def on_answer(answer: Answer, now: float) -> None:
        group = core.groups.by_id.get(membership.group_id) if isinstance(membership, Membership) else None
        if answer != DONE:
            if isinstance(membership, Membership) and membership.subscription.is_open:
                core.subscriptions.remove(membership.subscription, now)
            reply(Outcome(0, answer[0], answer[1].encode()), now)
        elif group:  # The answer waits for all that the group's source waits for.
            source = join.subscribe._replace(subscription=group.subscription.number)
            _reply_when_due(core, group.session, source, Outcome(0), reply, now)
        else:
            reply(Outcome(0), now)

    membership: Membership | Answer
    try:
        membership = add_membership(core, session, join, now)
    except InvalidArgument as error:
        membership = Code.INVALID, str(error)
    if not isinstance(membership, Membership):
        on_answer(membership, now)
    elif not (join.group and core.context.forwarder.join(membership, join, on_answer, now)):
        on_answer(join_here(core, membership, join, now), now)


def _reply_when_due(
    core: BrokerCore, session: Session, request: Request, outcome: Outcome, reply: Reply, now: float
) -> None:
    def reply_if_kept(code: int, now: float) -> None:
        if code == Code.OK or may_reply_before_stored(request, core):
            reply(outcome, now)
            return
        # The client asks again. FAILED tells it that this first attempt may have taken effect.
        if outcome.code == Code.OK and isinstance(request, control.Creation | Command):
            code = Code.FAILED
        reason = core.unavailable_reason(None) or core.log.bookkeeping_problem(None) or BRIEF_OUTAGE
        reply(Outcome(0, code, reason.encode()), now)

    is_logged, events = changes_the_log(request), core.context.events
    then: Then = partial(core.log.when_kept, reply_if_kept) if is_logged else partial(reply, outcome)
    match request:
        case Command() if not is_logged and request.name != control.EVICT:  # It has changed nothing.
            then(now)
        case control.Settlement():
            then(now)
        case control.Subscribe() if outcome.code == Code.OK:
            subscription = core.subscriptions.of(session)[request.subscription]
            if core.log.is_persistent and not request.standing_us:  # History moves its committed offsets.
                then = partial(subscription.when_live, then)
            events.when_settled(then, now, subscription)
        case _:
            events.when_settled(then, now, request if isinstance(request, control.Advertise) else None)


def _carry_out(core: BrokerCore, session: Session, request: Request, now: float) -> Answer:
    match request:
        case control.Creation():
            return _create(core, session, request)
        case control.Subscribe():
            return subscribe(core, session, request, now)
        case control.Unsubscribe(subscription=number):
            if (subscription := core.subscriptions.of(session).get(number)) is None:
                return Code.NOT_SUBSCRIBED, ""
            core.subscriptions.remove(subscription, now)
            return DONE
        case control.Advertise():
            return _advertise(core, session, request)
        case control.Service():
            return _serve(core, session, request)
        case control.Will():
            return _keep_will(core, session, request)
        case control.Consumed():
            core.log.offsets.commit(request)
            return DONE
        case control.Settlement():
            core.groups.settle(session, request, now)
            return DONE
        case Command():
            return run_admin_command(core, request, now)
    raise AssertionError("`submit` carries out every other request")


def _use(core: BrokerCore, session: Session, topic: str) -> Answer:
    code, text = core.topics.use(topic, session.quota)
    # After a restart a client may be back before whoever creates its topic.
    return DONE if code == Code.NO_SUCH_TOPIC and session.is_returning else (code, text)


def _create(core: BrokerCore, session: Session, request: control.Creation) -> Answer:
    check_topic(request.name)
    history = None if request.history == control.DEFAULT_HISTORY else request.history
    if history and history > control.MAX_HISTORY:
        return Code.LIMIT, f"a topic keeps at most {control.MAX_HISTORY} messages"
    return core.topics.create(request.name, history, session.quota)


def _advertise(core: BrokerCore, session: Session, request: control.Advertise) -> Answer:
    check_topic(request.topic)
    advertisements, limits = core.topics.advertisements, core.context.limits
    if not request.filters:
        advertisements.withdraw(session, request.topic)
        return DONE
    own = advertisements.by_session.get(session, {})
    if refusal := limits.refusal("max_advertisements", len(own) + (request.topic not in own)):
        return refusal
    if refusal := limits.refusal("max_filter_length", max(map(len, request.filters))):
        return refusal
    filters = [parse_filter(text) for text in request.filters]
    if (answer := _use(core, session, request.topic)) == DONE:
        strength = request.strength if request.has_strength else None
        advertisements.put(session, request.topic, Advertisement(filters, strength))
    return answer


def _serve(core: BrokerCore, session: Session, request: control.Service) -> Answer:
    check_command(request.name)
    served = core.commands.served_by(session)
    if not request.offered:
        core.commands.withdraw(session, request.name)
    elif refusal := core.context.limits.refusal("max_commands", len(served) + (request.name not in served)):
        return refusal
    else:
        core.commands.offer(session, request.name)
    return DONE


def _keep_will(core: BrokerCore, session: Session, will: control.Will) -> Answer:
    check_topic(will.topic)
    if len(will.payload) > control.MAX_WILL:
        return Code.LIMIT, "a last will has at most 64 KiB"
    if (answer := _use(core, session, will.topic)) == DONE:
        core.sessions.set_will(session, will)
    return answer
