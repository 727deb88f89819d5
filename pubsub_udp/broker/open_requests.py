"""Keeps the requests that a broker has not answered yet, and knows whether their callers still wait."""

from collections.abc import Callable
from functools import partial

from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Outcome

Reply = Callable[[Outcome, float], None]


class OpenRequest:
    def __init__(self, reply: Reply, deadline: float) -> None:
        self.reply = reply
        self.deadline = deadline
        self.on_cancel: Callable[[float], None] | None = None  # Whoever passes it on sets this.

    def is_wanted(self, now: float) -> bool:
        return now < self.deadline

    def cancel(self, now: float) -> None:
        self.deadline = -NEVER
        on_cancel, self.on_cancel = self.on_cancel, None
        if on_cancel:
            on_cancel(now)


class OpenRequests:
    """Holds the open requests of one client or link by id, so that a cancellation can find its request."""

    def __init__(self) -> None:
        self._by_id: dict[int, OpenRequest] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def add(self, request_id: int, reply: Reply, deadline: float) -> OpenRequest:
        request = self._by_id[request_id] = OpenRequest(partial(self._reply, request_id, reply), deadline)
        return request

    def cancel(self, request_id: int, now: float) -> None:
        if request := self._by_id.pop(request_id, None):
            request.cancel(now)

    def cancel_all(self, now: float) -> None:
        """Cancel them all, because callers take their requests for failed when the connection ends."""
        for request_id in list(self._by_id):
            self.cancel(request_id, now)

    def _reply(self, request_id: int, reply: Reply, outcome: Outcome, now: float) -> None:
        if request := self._by_id.pop(request_id, None):
            request.on_cancel = None  # It refers back to the request, and holds its argument.
        reply(outcome, now)
