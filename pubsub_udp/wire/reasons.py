"""Puts into words why a request or a connection was refused, and why messages are missing."""

from typing import Final

from pubsub_udp.wire.control import Code, GapReason
from pubsub_udp.wire.handshake import Routing

_CODES: Final = {code.value: code.name.lower().replace("_", " ") for code in Code}
_REFUSALS: Final[dict[int, str]] = {
    Code.LIMIT: "it is at a limit",
    Code.UNAVAILABLE: "it has not joined a ring yet",
    Code.KEY_NEEDED: "it needs a key; give one with --key-file (key_file=)",
    Code.WRONG_KEY: "it does not know this key; the key has to be in the broker's --key-file",
    Code.KEY_UNEXPECTED: "it has no keys; start it with --key-file, or connect without one",
}
_GAP_REASONS: Final[dict[int, str]] = {
    GapReason.OVERFLOW: "overflow",
    GapReason.TOPIC_DROPPED: "topic dropped",
    GapReason.EXPIRED: "ttl expired",
    GapReason.CUT_OFF: "broker cut off",
    GapReason.RETENTION: "retention",
    GapReason.COPIES_LOST: "copies lost",
    GapReason.SUBSCRIPTION_EXPIRED: "subscription expired",
    GapReason.STORE_DAMAGED: "store damaged",
    GapReason.SPOOL: "dropped from spool",
}


def code_name(code: int) -> str:
    return _CODES.get(code, f"code {code}")


def refusal_text(code: int) -> str:
    """Return why a connection was refused or closed, with the remedy if there is one."""
    return _REFUSALS.get(code) or code_name(code)


def gap_reason_name(reason: int) -> str:
    return _GAP_REASONS.get(reason, f"reason {reason}")


def routing_name(routing: int) -> str:
    return next((each.name.lower() for each in Routing if each == routing), f"number {routing}")
