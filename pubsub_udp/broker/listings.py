"""Queues the requests for the status and for the lists of topics and durable subscriptions."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from pubsub_udp.broker.background import BackgroundJobs, Work
from pubsub_udp.broker.open_requests import Reply
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.sink import Sink
from pubsub_udp.wire.control import Code, Outcome

MAX_WAITING: Final = 10_000  # for each connection
TOO_MANY: Final = Outcome(
    0, Code.LIMIT, b"this client has too many lists open; wait for their answers before asking for more"
)

MakeListing = Callable[[float], Work[Outcome]]


class Listings:
    """Makes one answer at a time, since each can take 16 MiB. Connections take turns."""

    def __init__(self, jobs: BackgroundJobs) -> None:
        self._jobs = jobs
        self._waiting: dict[tuple[Session, Sink | None], deque[tuple[MakeListing, Reply]]] = {}

    def ask(self, session: Session, make: MakeListing, reply: Reply, now: float) -> None:
        waiting = self._waiting.setdefault((session, session.sink), deque())
        if len(waiting) >= MAX_WAITING:
            reply(TOO_MANY, now)
            return
        waiting.append((make, reply))
        if self not in self._jobs.running:
            self._start_next(now)

    def _start_next(self, now: float) -> None:
        while self._waiting:
            session, sink = asker = next(iter(self._waiting))
            waiting = self._waiting.pop(asker)
            make, reply = waiting.popleft()
            if session.sink is not sink:
                continue  # The connection has ended, so nobody waits for its answers.
            if waiting:
                self._waiting[asker] = waiting
            if session.connection and session.connection.has_too_many_replies:
                reply(TOO_MANY, now)
                continue
            self._jobs.run(self, make(now), partial(self._finish, reply))
            return

    def _finish(self, reply: Reply, outcome: Outcome, now: float) -> None:
        reply(outcome, now)
        self._start_next(now)
