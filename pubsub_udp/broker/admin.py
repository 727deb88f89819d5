"""The commands that the broker serves itself. Their names start with `$`."""

from io import BytesIO
from itertools import islice
from typing import Any, Final

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.cluster import TopicEvent
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.lazy_tables import LazyList, in_order, json_pieces
from pubsub_udp.broker.log.offsets import NO_STORE
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.status import shortened, status
from pubsub_udp.matching.names import SESSION_PREFIX
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Outcome
from pubsub_udp.wire.header import MAX_MESSAGE
from pubsub_udp.wire.topic_state import TopicState

LISTINGS: Final = (control.STATUS, control.LIST_TOPICS, control.LIST_DURABLE)
TOO_LONG: Final = Outcome(
    0, Code.LIMIT, b"the answer is over 16 MiB; `pubsub-udp status` gives the count and the first entries"
)
SHORTER_LENGTHS: Final = (10_000, 100)  # The lists of a status that is too long are cut to these, in turn.


def run_admin_command(core: BrokerCore, command: Command, now: float) -> Answer:
    """Carry out a command that is not a listing."""
    argument = command.argument.decode(errors="replace")
    match command.name:
        case control.DROP_TOPIC if argument not in core.topics.by_name:
            return Code.NO_SUCH_TOPIC, ""
        case control.DROP_TOPIC:
            core.drop_topic(argument)
            core.context.events.notify(TopicEvent(argument, None, TopicState.DROPPED))
            return DONE
        case control.EVICT:
            return DONE if any(evict(argument, now) for evict in core.evictors) else (Code.NO_SUCH_CLIENT, "")
        case control.DELETE_DURABLE:
            core.groups.release_durable(argument, takes_over=False, now=now)
            if group := core.groups.by_id.get(argument):
                members = ", ".join(
                    islice((repr(each.client) for each in group.dispatcher.members.values()), 5)
                )
                return Code.INVALID, f"it is in use by {members}; stop or evict all that use it first"
            return core.log.offsets.delete(argument)
        case control.READY if command.argument == control.WITH_TIME and core.wall_clock:
            return Code.OK, f"{core.wall_clock():.3f}"
        case control.READY:
            return DONE
    return Code.UNSUPPORTED, f"there is no command {command.name!r}"


def make_listing(core: BrokerCore, command: str, session: Session, now: float) -> Work[Outcome]:
    """Make the answer to a request for the status, the topics or the durable subscriptions."""
    if command == control.LIST_TOPICS:

        def is_listed(topic: str) -> bool:
            return not topic.startswith(SESSION_PREFIX) and session.may_see(topic)

        return (yield from _as_json(LazyList(in_order(list(core.topics.by_name), is_listed))))
    if command == control.LIST_DURABLE:
        if not core.log.is_persistent:
            return Outcome(0, Code.UNSUPPORTED, NO_STORE.encode())
        rows = core.log.offsets.listing(now)
        visible = (row if row and session.may_manage(row["key"]) else None for row in rows)
        return (yield from _as_json(LazyList(visible)))
    outcome = yield from _as_json(status(core, now))
    for most in SHORTER_LENGTHS:
        if outcome is TOO_LONG:
            outcome = yield from _as_json(shortened(status(core, now), most))
    return outcome


def _as_json(document: Any) -> Work[Outcome]:
    body = BytesIO()
    for work, text in json_pieces(document):
        body.write(text.encode())
        if body.tell() > MAX_MESSAGE:
            return TOO_LONG
        yield work
    return Outcome(0, Code.OK, body.getvalue())
