"""The commands that the broker serves itself. Their names start with `$`."""

from io import BytesIO
from typing import TYPE_CHECKING, Any, Final

from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.background import Work
from pubsub_udp.broker.lazy_tables import LazyList, in_order, json_pieces
from pubsub_udp.broker.session import Member
from pubsub_udp.broker.status import shortened
from pubsub_udp.broker.subscribing import NO_STORE
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command, Outcome
from pubsub_udp.wire.header import MAX_MESSAGE

if TYPE_CHECKING:
    from pubsub_udp.node.broker_node import BrokerNode

TOO_LONG: Final = Outcome(
    0, Code.LIMIT, b"the answer is over 16 MiB; `pubsub-udp status` gives the count and the first entries"
)
SHORTER_LENGTHS: Final = (10_000, 100)  # to which the lists of a status that is too long are cut


def run_own_command(broker: "BrokerNode", command: Command, member: Member, now: float) -> Answer:
    """Carry out a command that is not a listing."""
    argument, journal = command.argument.decode(errors="replace"), broker.journal
    match command.name:
        case control.DROP_TOPIC:
            return broker.exchange.drop(argument), ""
        case control.EVICT:
            found = broker.sessions.evict(argument, now) or broker.classic.evict(argument)
            return DONE if found else (Code.NO_SUCH_CLIENT, "")
        case control.DELETE_DURABLE:
            return journal.subscribers.delete(argument) if journal else (Code.UNSUPPORTED, NO_STORE)
        case control.READY:
            return DONE
    return Code.UNSUPPORTED, f"there is no command {command.name!r}"


def make_listing(broker: "BrokerNode", command: str, member: Member, now: float) -> Work[Outcome]:
    """Make the answer to a request for the status, the topics or the durable subscriptions."""
    if command == control.LIST_TOPICS:
        return (yield from _as_json(LazyList(in_order(list(broker.exchange.topics), member.may_see))))
    if command == control.LIST_DURABLE:
        if broker.journal is None:
            return Outcome(0, Code.UNSUPPORTED, NO_STORE.encode())
        rows = broker.journal.subscribers.listing(now).items
        visible = (row if row and member.may_manage(row["key"]) else None for row in rows)
        return (yield from _as_json(LazyList(visible)))
    outcome = yield from _as_json(broker.tables(now))
    for most in SHORTER_LENGTHS:
        if outcome is TOO_LONG:
            outcome = yield from _as_json(shortened(broker.tables(now), most))
    return outcome


def _as_json(document: Any) -> Work[Outcome]:
    body = BytesIO()
    for work, text in json_pieces(document):
        body.write(text.encode())
        if body.tell() > MAX_MESSAGE:
            return TOO_LONG
        yield work
    return Outcome(0, Code.OK, body.getvalue())
