"""A load test's payload has the message's number and time, and then text that varies with the number."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from random import Random
from struct import Struct
from typing import Any, Final

from pubsub_udp.cli.load.plan import Plan

HEAD_SIZE: Final = 16
MAX_MESSAGES: Final = 1 << 32

_HEAD: Final = Struct(">Qd")
_SHORT_HEAD: Final = Struct(">Id")  # which base64 makes as long


class Payloads:
    """The bodies are made beforehand, or making them would take as long as publishing."""

    def __init__(self, plan: Plan) -> None:
        length = plan.size - HEAD_SIZE
        count = 251 if length < 1 << 16 else 3
        text = Random(plan.root).randbytes(length // 2 + count).hex().encode()
        self.bodies = [text[start : start + length] for start in range(count)]
        self._pack: Callable[[int, float], bytes] = _pack_text if plan.is_classic else _HEAD.pack
        self.read_head: Callable[[bytes], Any] = _read_text if plan.is_classic else _HEAD.unpack

    def make(self, number: int, now: float) -> bytes:
        return self._pack(number, now) + self.bodies[number % len(self.bodies)]


def _pack_text(number: int, now: float) -> bytes:
    """The classic dialect carries no NUL."""
    return b64encode(_SHORT_HEAD.pack(number, now))


def _read_text(head: bytes) -> tuple[Any, ...]:
    return _SHORT_HEAD.unpack(b64decode(head))
