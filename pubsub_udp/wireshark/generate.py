"""Writes the Wireshark dissector: tables made from the construct layouts, followed by engine.lua."""

import json
import operator
import struct
from collections.abc import Iterable, Mapping
from importlib.resources import files
from typing import Any, Final

from construct.expr import BinExpr

from pubsub_udp import dissection
from pubsub_udp.dissection import (
    Conditional,
    Converted,
    Expression,
    Group,
    Implied,
    ImpliedSizes,
    Member,
    Number,
    Octets,
    Pieces,
    Repeated,
)
from pubsub_udp.wire import header
from pubsub_udp.wire.batch import HAS_DELAYS
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import Verdict
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.repair import WINDOW
from pubsub_udp.wire.sealing import READABLE, READABLE_IF_COMPACT

ENGINE: Final = files("pubsub_udp.wireshark") / "engine.lua"
BANNER: Final = """\
-- Wireshark dissector for pubsub-udp. `pubsub-udp dissector --install` installs it.
-- Generated from pubsub_udp/wire/ and pubsub_udp/wireshark/engine.lua. Edit those, not this file.
"""
# With these codes the request was taken: it worked, had nothing to do, or failed later.
NOT_REFUSALS: Final = (Code.OK, Code.ALREADY_EXISTS, Code.FAILED)
# Lua 5.2 has no bit operators, but every Wireshark has the `bit` library.
OPERATORS: Final = {
    operator.and_: "bit.band({}, {})",
    operator.or_: "bit.bor({}, {})",
    operator.add: "({} + {})",
    operator.sub: "({} - {})",
    operator.mul: "({} * {})",
    operator.floordiv: "math.floor({} / {})",
    operator.eq: "({} == {} and 1 or 0)",
    operator.ne: "({} ~= {} and 1 or 0)",
    operator.gt: "({} > {} and 1 or 0)",
    operator.ge: "({} >= {} and 1 or 0)",
    operator.lt: "({} < {} and 1 or 0)",
    operator.le: "({} <= {} and 1 or 0)",
}


def dissector() -> str:
    constants = {
        "DEFAULT_PORT": header.DEFAULT_PORT,
        "MAX_DATAGRAM": header.MAX_DATAGRAM,
        "WINDOWED": header.WINDOWED,
        "COMPACT": header.COMPACT,
        "KIND_MASK": dissection.KIND_MASK,
        "CLASSIC_HEAD_SIZE": header.HEADER.sizeof(),
        "FLAGS": table(dissection.FLAGS | dissection.COMPACT_FLAGS, 1),
        "KINDS": table({kind.value: json.dumps(kind.name) for kind in Kind}, 1),
        "REFUSE": Verdict.REFUSE.value,
        "REFUSALS": table({code.value: json.dumps(code.name) for code in Code if code not in NOT_REFUSALS}),
        "UNNUMBERED": table({kind.value: "true" for kind in sorted(header.UNNUMBERED)}),
        "CLASSIC_HEAD": members(dissection.group("classic", header.HEADER).members, 1),
        "HEAD": members(dissection.head().members, 1),
        "FIRST_HEAD": members(dissection.first_head().members, 1),
        "LATER_HEAD": members(dissection.later_head().members, 1),
        "COMPACT_ACK": member(dissection.compact_ack(), 1),
        "ABRIDGED_HEAD": member(dissection.abridged_head(), 1),
        "ABRIDGED_BATCH": member(dissection.abridged_batch(), 1),
        "REPAIR_HEAD": member(dissection.repair_head(), 1),
        "REPAIR_WINDOW": WINDOW,
        "HAS_DELAYS": HAS_DELAYS,
        "TAG_SIZE": header.TAG_SIZE,
        "READABLE": table({int(kind): size for kind, size in READABLE.items()}),
        "READABLE_IF_COMPACT": table({int(kind): size for kind, size in READABLE_IF_COMPACT.items()}),
        "ENVELOPED": table({kind.value: "true" for kind in dissection.ENVELOPED}),
        "ENVELOPE": member(dissection.envelope_tail(), 1),
        "BODIES": table({kind.value: member(body, 2) for kind, body in dissection.bodies().items()}, 1),
    }
    lines = "".join(f"local {name} = {value}\n" for name, value in constants.items())
    return f"{BANNER}\n{lines}\n{ENGINE.read_text(encoding='utf-8')}"


def member(described: Member, depth: int) -> str:
    entries: dict[str, Any] = {"is": json.dumps(type(described).__name__), "name": json.dumps(described.name)}
    match described:
        case Number():
            names = {value: json.dumps(name) for value, name in described.value_names.items()}
            entries |= {"type": json.dumps(number_type(described)), "size": described.size}
            entries |= {"hex": described.is_id and "true", "names": names and table(names)}
            entries |= {"bits": described.bit_names and table(described.bit_names)}
            entries |= {"skippable": described.is_skippable and "true"}
        case Converted():
            entries |= {"shown": function(described.shown), "item": member(described.number, depth)}
        case Implied():
            entries |= {"value": function(described.value)}
        case ImpliedSizes():
            entries |= {"less": json.dumps(described.less)}
        case Octets():
            entries |= {"text": described.is_text and "true", "size": function(described.size)}
            entries |= {"prefix": described.prefix and described.prefix.size}
        case Pieces():
            entries |= {"text": described.is_text and "true", "sizes": json.dumps(described.sizes)}
        case Repeated():
            entries |= {"count": function(described.count), "item": member(described.item, depth)}
            entries |= {"prefix": described.prefix and described.prefix.size}
        case Group():
            entries |= {"members": members(described.members, depth)}
        case Conditional():
            entries |= {"condition": function(described.condition), "item": member(described.member, depth)}
            entries |= {"otherwise": described.otherwise and member(described.otherwise, depth)}
    return table({key: value for key, value in entries.items() if value})


def number_type(number: Number) -> str:
    whole = f"{'int' if number.code.islower() else 'uint'}{struct.calcsize(f'>{number.code}') * 8}"
    return {"f": "float", "d": "double"}.get(number.code, whole)


def members(described: Iterable[Member], depth: int) -> str:
    return block((member(one, depth + 1) for one in described), depth)


def function(expression: Expression) -> str | None:
    return None if expression is None else f"function(values) return {formula(expression)} end"


def formula(expression: Expression) -> str:
    if isinstance(expression, int):
        return str(int(expression))
    if dissection.field_named_by(expression):
        return repr(expression).replace("this", "values", 1).replace("'", '"')
    if isinstance(expression, BinExpr) and expression.op in OPERATORS:
        return OPERATORS[expression.op].format(formula(expression.lhs), formula(expression.rhs))
    raise TypeError(f"{expression!r} cannot be written in Lua; use a `this` expression")


def table(entries: Mapping[Any, Any], depth: int = 0) -> str:
    """Return a Lua table: on one line, or with a line for each entry if there is a depth."""
    items = [f"{f'[{key}]' if isinstance(key, int) else key} = {value}" for key, value in entries.items()]
    return block(items, depth) if depth else f"{{ {', '.join(items)} }}"


def block(items: Iterable[str], depth: int) -> str:
    return "{\n" + "".join(f"{'    ' * depth}{item},\n" for item in items) + "    " * (depth - 1) + "}"
