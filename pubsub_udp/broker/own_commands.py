"""The commands that the broker serves itself. Their names start with `$`."""

import json
from typing import TYPE_CHECKING, Final

from pubsub_udp.broker.answer import DONE, Answer
from pubsub_udp.broker.member import Member
from pubsub_udp.broker.status import shortened
from pubsub_udp.broker.subscribing import NO_STORE
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Command
from pubsub_udp.wire.header import MAX_MESSAGE

if TYPE_CHECKING:
    from pubsub_udp.broker.core import BrokerCore

TOO_LONG: Final = Code.LIMIT, "the answer is over 16 MiB"


def run_own_command(broker: "BrokerCore", command: Command, member: Member, now: float) -> Answer:
    argument, journal = command.argument.decode(errors="replace"), broker.journal
    match command.name:
        case control.DROP_TOPIC:
            return broker.exchange.drop(argument), ""
        case control.EVICT:
            found = broker.sessions.evict(argument, now) or broker.classic.evict(argument)
            return DONE if found else (Code.NO_SUCH_CLIENT, "")
        case control.LIST_TOPICS:
            return _as_json(sorted(filter(member.may_see, broker.exchange.topics)))
        case control.LIST_DURABLE if journal:
            rows = journal.subscribers.listing(now)
            return _as_json([row for row in rows if member.may_manage(row["key"])])
        case control.DELETE_DURABLE if journal:
            return journal.subscribers.delete(argument)
        case control.LIST_DURABLE | control.DELETE_DURABLE:
            return Code.UNSUPPORTED, NO_STORE
        case control.READY:
            return DONE
        case control.STATUS:
            tables = broker.status(now)
            answers = (_as_json(shortened(tables, most) if most else tables) for most in (0, 10_000, 100))
            return next((each for each in answers if each[0] == Code.OK), TOO_LONG)
    return Code.UNSUPPORTED, f"there is no command {command.name!r}"


def _as_json(value: object) -> Answer:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return (Code.OK, text) if len(text.encode()) <= MAX_MESSAGE else TOO_LONG
