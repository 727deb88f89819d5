"""Says why a request cannot be carried out at this broker at present. Its client then tries again."""

from collections.abc import Sequence
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.matching.names import spans_owners
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Command, Request

# This is the reason given when the cause of a failure is already over.
BRIEF_OUTAGE: Final = "the ring is changing, or the store could not be written"


def owned_topics(request: control.Subscribe, core: BrokerCore) -> list[str]:
    """Return the topics that the request names outright, and that this broker is in charge of."""
    return [each for each in request.patterns if not spans_owners(each) and core.context.placement.owns(each)]


def changes_the_log(request: Request) -> bool:
    if isinstance(request, Command):
        return request.name in (control.DROP_TOPIC, control.DELETE_DURABLE)
    return not isinstance(request, control.Service | control.Unsubscribe | control.Settlement)


def may_reply_before_stored(request: Request, core: BrokerCore) -> bool:
    """Return whether the request may be answered although the store cannot be written.

    What it changes is written once the store can be. A crash before that repeats messages, and loses none.
    """
    if not core.log.is_unwritable or core.log.is_replicated:
        return False
    if isinstance(request, control.Subscribe):
        return not request.durable or core.log.offsets.is_written(request.durable)
    return isinstance(request, control.Consumed)


def unavailable_reason(request: Request, core: BrokerCore) -> str | None:
    request = request.subscribe if isinstance(request, control.Join) else request
    problems = map(core.log.bookkeeping_problem, _additions(request, core))
    return _reason_against_use(request, core) or next(filter(None, problems), None)


def _additions(request: Request, core: BrokerCore) -> Sequence[str | None]:
    """Return the topics that the request adds to the log, and None for a new durable subscription."""
    topics = core.topics.by_name
    match request:
        case control.Creation(name=topic) if topic not in topics or core.log.is_unwritable:
            return [topic]
        case control.Advertise(topic=topic) | control.Will(topic=topic) if topic not in topics:
            return [topic]
        case control.Subscribe(durable=durable) if not durable or not core.log.offsets.exists(durable):
            new = [each for each in owned_topics(request, core) if each not in topics]
            return [*new, None] if durable else new
    return ()


def _reason_against_use(request: Request, core: BrokerCore) -> str | None:
    def first_reason(topics: Sequence[str | None]) -> str | None:
        return next(filter(None, map(core.unavailable_reason, topics)), None)

    placement = core.context.placement
    match request:
        case control.Creation(name=topic) | control.Advertise(topic=topic) | control.Will(topic=topic):
            return core.unavailable_reason(topic)
        case control.Subscribe():
            searches_retained = request.retained and any(map(spans_owners, request.patterns))
            needs_all = (request.starts_in_the_past or searches_retained) and not request.standing_us
            topics: Sequence[str | None] = [None] if needs_all else owned_topics(request, core)
            return placement.membership_problem(request.epoch) or first_reason(topics)
        case control.Consumed():
            owned = [mark.topic for mark in request.marks if placement.owns(mark.topic)]
            return placement.membership_problem(request.epoch) or first_reason(owned)
        case Command(name=control.READY):
            return placement.membership_problem()
        case Command(name=control.DROP_TOPIC):
            return core.unavailable_reason(request.argument.decode(errors="replace"))
        case Command(name=control.DELETE_DURABLE):
            return core.unavailable_reason(None)
        case Command(name=control.LIST_TOPICS | control.LIST_DURABLE):
            return placement.unavailable_reason(None)
        case control.Service(name=name) | Command(name=name) if not name.startswith("$"):
            return placement.membership_problem() or (
                None if placement.owns(name) else "the ring is changing"
            )
    return None
