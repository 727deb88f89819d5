"""Requests are kept here until they have an outcome.

A request goes to the owners of the topics that it names, or to some `Members` of a ring. It is sent again
after a lost connection, a change of the ring, or the answer that the broker is unavailable. The exception is
an application's command, which must run at most once: it fails if its connection is lost.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial

from pubsub_udp.client.connection_pool import BrokerConnection, ConnectionPool
from pubsub_udp.client.unavailability import UnavailabilityTracker
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.control import (
    CANCEL,
    COMMAND,
    DEFAULT_HISTORY,
    REQUEST_CODECS,
    Code,
    Command,
    Creation,
    Join,
    Outcome,
    Request,
    Settlement,
    Subscribe,
)
from pubsub_udp.wire.handshake import Capability
from pubsub_udp.wire.header import Kind

_KINDS = {codec.value_type: kind for kind, codec in REQUEST_CODECS.items()}
_NOT_HERE = (Code.NO_SUCH_CLIENT, Code.NOT_SUBSCRIBED)
_GONE = (*_NOT_HERE, Code.NO_SUCH_TOPIC)


class Members(Enum):
    """These name the ring members that a request goes to, when no topic or command decides that."""

    ANY = auto()
    ALL = auto()
    KNOWN = auto()  # those that the client already has a connection to


RequestTarget = Members | Sequence[str]


class PendingRequest:
    def __init__(
        self,
        number: int,
        make: Callable[[int, float], Request],
        to: RequestTarget,
        on_outcome: Callable[[Outcome, float], None] | None,
    ) -> None:
        self.number = number
        # It is called with the id and the time at each sending, so that cursors are never stale.
        self.make = make
        self.to = to
        self.on_outcome = on_outcome
        self.outcome: Outcome | None = None
        self.survives_abandonment = False
        self.may_repeat = True
        self.is_for_one_view = False  # Answers from before the ring changed do not count.
        self.is_removal = False
        self.failure_is_final = False  # If False, FAILED means that it ran but could not be stored yet.
        self.has_run = False  # A broker has carried it out, but could not confirm that.
        self.may_have_run = False  # It was sent to a broker whose answer was lost or no longer counts.
        self.sent: dict[BrokerConnection, Connection] = {}
        # Each of these cancels a command's latest sending to that broker.
        self.cancellations: dict[BrokerConnection, Callable[[float], None]] = {}
        self.answers: dict[BrokerConnection, Outcome] = {}

    def is_caused_by_earlier_attempt(self, code: int) -> bool:
        """Return whether a refusal only reports what an earlier sending of this request has done."""
        if code == Code.ALREADY_EXISTS:
            return self.has_run  # A guess could tell two clients that each has created the topic.
        return self.is_removal and code in _GONE and (self.has_run or self.may_have_run)


class Requests:
    def __init__(self, changed: set[object], unavailability: UnavailabilityTracker) -> None:
        self.pending: dict[int, PendingRequest] = {}
        # The classic client has no pool, and reads `pending` instead.
        self.pool: ConnectionPool | None = None
        self._changed = changed
        self._unavailability = unavailability
        self._last_number = 0

    @property
    def epoch(self) -> int:
        return self.pool.epoch if self.pool else 0

    def submit(
        self,
        make: Callable[[int, float], Request],
        to: RequestTarget,
        now: float,
        on_outcome: Callable[[Outcome, float], None] | None = None,
    ) -> PendingRequest:
        pending = self._register(PendingRequest(0, make, to, on_outcome))
        self._send(pending, now)
        return pending

    def create_topic(self, name: str, history: int | None, now: float) -> PendingRequest:
        depth = DEFAULT_HISTORY if history is None else history
        return self.submit(lambda request, _: Creation(name, request, history=depth), [name], now)

    def abandon(self, pending: PendingRequest) -> None:
        if not pending.survives_abandonment:
            self.pending.pop(pending.number, None)

    def give_up(self, pending: PendingRequest, now: float) -> None:
        """Abandon the request, and keep it from starting if it is a command that is still on its way."""
        self.abandon(pending)
        for cancel in pending.cancellations.values():
            cancel(now)

    def targets(self, to: RequestTarget) -> list[BrokerConnection]:
        pool = self.pool
        if pool is None:
            return []
        if to is Members.ALL:
            return pool.to_every_member()
        if to is Members.KNOWN:
            return pool.to_known_members()
        if to is Members.ANY:
            return sorted(pool.connected, key=lambda broker: broker is not pool.first)[:1]
        return list(
            {broker: None for key in (to if pool.view else to[:1]) if (broker := pool.broker_for(key))}
        )

    def send_due(self, now: float) -> None:
        for pending in list(self.pending.values()):
            self._send(pending, now)

    def on_redirect(self, now: float) -> None:
        for pending in self.pending.values():
            pending.may_have_run |= bool(pending.sent)
        for pending in [each for each in self.pending.values() if each.is_for_one_view]:
            del self.pending[pending.number]
            pending.sent, pending.answers = {}, {}
            self._register(pending)
        self.send_due(now)

    def detach(self, broker: BrokerConnection, now: float) -> None:
        reason = b"the connection to the broker was lost before the reply, and it may have run"
        for pending in list(self.pending.values()):
            if pending.is_for_one_view:
                pending.answers.pop(broker, None)
            if pending.sent.pop(broker, None):
                pending.may_have_run = True
                if not pending.may_repeat:
                    self.conclude(Outcome(pending.number, Code.FAILED, reason), now)

    def on_outcome(self, broker: BrokerConnection, outcome: Outcome, now: float) -> None:
        pending = self.pending.get(outcome.request)
        if pending is None or broker not in pending.sent:
            return
        if outcome.code == Code.UNAVAILABLE or (outcome.code == Code.FAILED and not pending.failure_is_final):
            pending.has_run |= outcome.code == Code.FAILED
            del pending.sent[broker]
            self._unavailability.note(outcome.text, now)
            return
        pending.answers[broker] = outcome
        if pending.is_for_one_view or pending.to in (Members.ALL, Members.KNOWN):
            self._conclude_if_answered(pending, self.targets(pending.to), now)
        else:
            self.conclude(outcome, now)

    def conclude(self, outcome: Outcome, now: float) -> None:
        if pending := self.pending.pop(outcome.request, None):
            outcome = (
                Outcome(outcome.request) if pending.is_caused_by_earlier_attempt(outcome.code) else outcome
            )
            pending.outcome = outcome
            self._changed.add(pending)
            if pending.on_outcome:
                pending.on_outcome(outcome, now)

    def _register(self, pending: PendingRequest) -> PendingRequest:
        pending.number = self._last_number = self._last_number + 1
        self.pending[pending.number] = pending
        return pending

    def _send(self, pending: PendingRequest, now: float) -> None:
        if pending.sent and not pending.may_repeat:
            return
        targets = self.targets(pending.to)
        for broker in targets:
            if broker.connection and broker not in pending.sent and broker not in pending.answers:
                request = pending.make(pending.number, now)
                if lack := _lacking_feature(request, broker.cts.capabilities):
                    text = f"{broker.cts.name!r} is of an older release, without {lack}; upgrade it"
                    pending.answers[broker] = Outcome(pending.number, Code.UNSUPPORTED, text.encode())
                    continue
                pending.sent[broker] = broker.connection
                kind = _KINDS[type(request)]
                record = broker.connection.send_control(kind, REQUEST_CODECS[kind].encode(request), now)
                if isinstance(request, Command):
                    pending.cancellations[broker] = partial(_cancel, request, record, broker.connection)
        self._conclude_if_answered(pending, targets, now)

    def _conclude_if_answered(
        self, pending: PendingRequest, targets: list[BrokerConnection], now: float
    ) -> None:
        """Conclude once every target has answered. A refusal outweighs OK, and OK outweighs "not here"."""
        if targets and all(broker in pending.answers for broker in targets):
            answers = pending.answers.values()
            self.conclude(max(answers, key=lambda each: (each.code not in _NOT_HERE, each.code)), now)


def _lacking_feature(request: Request, capabilities: int) -> str | None:
    """Return what the request needs and the broker lacks, since that would misread or ignore it."""
    if isinstance(request, Join | Settlement) and not capabilities & Capability.GROUPS:
        return "groups and manual acknowledgement"
    request = request.subscribe if isinstance(request, Join) else request
    if not isinstance(request, Subscribe):
        return None
    if request.since_us is not None and not capabilities & Capability.SINCE:
        return "subscriptions that start from a time"
    return "retained messages" if request.retained and not capabilities & Capability.RETAINED else None


def _cancel(command: Command, record: Record, connection: Connection, now: float) -> None:
    record.expire(command.ttl_us or 0)
    connection.send_control(Kind.COMMAND, COMMAND.encode(Command(command.request, CANCEL)), now)
