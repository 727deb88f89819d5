"""Requests that have no outcome yet. Those that may be are sent again on each new connection."""

from collections.abc import Callable

from pubsub_udp.transport.connection import Connection
from pubsub_udp.wire.control import REQUEST_CODECS, Code, Outcome, Request

_KINDS = {codec.value_type: kind for kind, codec in REQUEST_CODECS.items()}


class Pending:
    def __init__(
        self,
        number: int,
        make: Callable[[int, float], Request],
        on_outcome: Callable[[Outcome, float], None] | None,
    ) -> None:
        self.number = number
        self.make = make  # called at each sending with the id and the time, so cursors are never stale
        self.on_outcome = on_outcome
        self.outcome: Outcome | None = None
        self.outlives_its_waiter = False
        self.may_repeat = True


class Requests:
    def __init__(self, changed: set[object]) -> None:
        self.pending: dict[int, Pending] = {}
        self._changed = changed
        self._last_number = 0
        self._connection: Connection | None = None

    def submit(
        self,
        make: Callable[[int, float], Request],
        now: float,
        on_outcome: Callable[[Outcome, float], None] | None = None,
    ) -> Pending:
        self._last_number += 1
        pending = self.pending[self._last_number] = Pending(self._last_number, make, on_outcome)
        self._send(pending, now)
        return pending

    def abandon(self, pending: Pending) -> None:
        if not pending.outlives_its_waiter:
            self.pending.pop(pending.number, None)

    def attach(self, connection: Connection, now: float) -> None:
        self._connection = connection
        for pending in self.pending.values():
            self._send(pending, now)

    def detach(self, now: float) -> None:
        self._connection = None
        reason = b"the connection to the broker was lost before the reply, and it may have run"
        for pending in [each for each in self.pending.values() if not each.may_repeat]:
            self.on_outcome(Outcome(pending.number, Code.FAILED, reason), now)

    def on_outcome(self, outcome: Outcome, now: float) -> None:
        if pending := self.pending.pop(outcome.request, None):
            pending.outcome = outcome
            self._changed.add(pending)
            if pending.on_outcome:
                pending.on_outcome(outcome, now)

    def _send(self, pending: Pending, now: float) -> None:
        if self._connection:
            request = pending.make(pending.number, now)
            kind = _KINDS[type(request)]
            self._connection.send_control(kind, REQUEST_CODECS[kind].encode(request), now)
