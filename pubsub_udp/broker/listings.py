"""Queues the requests for the status and for the lists of topics and durable subscriptions."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.broker.background import BackgroundJobs, Work
from pubsub_udp.broker.open_requests import Reply
from pubsub_udp.broker.session import MAX_UNREAD_OUTCOMES, Member
from pubsub_udp.transport.listener import Peer
from pubsub_udp.wire import control
from pubsub_udp.wire.control import Code, Outcome

LISTINGS: Final = (control.STATUS, control.LIST_TOPICS, control.LIST_DURABLE)
MAX_WAITING: Final = 10_000  # for each connection
TOO_MANY: Final = Outcome(
    0, Code.LIMIT, b"this client has too many lists open; wait for their answers before asking for more"
)


class _Request(NamedTuple):
    command: str
    member: Member
    reply: Reply


class Listings:
    """Makes one answer at a time, since each can take 16 MiB. Connections take turns."""

    def __init__(self, lookups: BackgroundJobs, make: Callable[[str, Member, float], Work[Outcome]]) -> None:
        self._lookups = lookups
        self._make = make
        self._waiting: dict[Peer, deque[_Request]] = {}

    def ask(self, command: str, member: Member, peer: Peer, reply: Reply, now: float) -> None:
        waiting = self._waiting.setdefault(peer, deque())
        if len(waiting) >= MAX_WAITING:
            reply(TOO_MANY, now)
            return
        waiting.append(_Request(command, member, reply))
        if self not in self._lookups.running:
            self._start_next(now)

    def _start_next(self, now: float) -> None:
        while self._waiting:
            peer = next(iter(self._waiting))
            waiting = self._waiting.pop(peer)
            command, member, reply = waiting.popleft()
            if member.peer is not peer:
                continue  # the connection has ended, so nobody waits for its answers
            if waiting:
                self._waiting[peer] = waiting
            if peer.connection.outbound.control_queue.undelivered_cost > MAX_UNREAD_OUTCOMES:
                reply(TOO_MANY, now)
                continue
            self._lookups.run(self, self._make(command, member, now), partial(self._finish, reply))
            return

    def _finish(self, reply: Reply, outcome: Outcome, now: float) -> None:
        reply(outcome, now)
        self._start_next(now)
