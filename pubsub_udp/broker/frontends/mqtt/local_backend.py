"""Joins an MQTT session to the core of its own broker. It is the session's `ClientConnection` there."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.delivery_queue import DeliveryQueue
from pubsub_udp.broker.frontends.mqtt.backend import Client, record_batch
from pubsub_udp.broker.frontends.mqtt.context import RETRY_INTERVAL, MqttContext
from pubsub_udp.broker.frontends.mqtt.offline_sessions import OfflineSessions
from pubsub_udp.broker.receipt import DONE, OnAnswer, Receipt, Then
from pubsub_udp.broker.requests import submit
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import record_in, session_topic
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import Code, Command, Join, Outcome, Request, Subscribe, Unsubscribe

# With a store, a message is answered before other brokers or slow subscribers have it. The client is not read
# while they lack so many bytes.
UNCONFIRMED_WINDOW: Final = 4 << 20
SMALL_GROWTH: Final = 16 << 10  # A window of messages in flight adds less to a record.

Attempt = Callable[[float], bool]  # It returns False if it has to be made again.


class LocalBackend:
    has_failed = False

    def __init__(
        self, context: MqttContext, offline: OfflineSessions, session: Session, client: Client
    ) -> None:
        self.is_durable = context.core.log.has_store
        self._context = context
        self._core = context.core
        self._offline = offline
        self._session = session
        self._client = client
        self._connection: _Connection | None = None
        self._topic = session_topic(session.key_name, session.name)
        self._requests: list[Attempt] = []  # These wait for a retry.
        self._batches: deque[Attempt] | None = None  # So do these, in order.
        self._latest: dict[int, Request] = {}  # Each subscription's unanswered request, by its number
        self._unconfirmed_bytes = 0

    @property
    def is_busy(self) -> bool:
        return self._unconfirmed_bytes > UNCONFIRMED_WINDOW

    @property
    def is_idle(self) -> bool:
        return not self._requests and not self._batches

    def unavailable_reason(self, now: float) -> str | None:
        return self._core.log.read_problem(None) or self._core.log.append_problem(self._topic, SMALL_GROWTH)

    def open(self, now: float) -> None:
        self._attempt(self._try_to_open, now)

    def save(self, record: bytes, ttl: float | None, then: OnAnswer, now: float) -> None:
        self._attempt(partial(self._try_to_save, record, ttl, then), now)

    def publish(self, topic: str, salt: int, batch: Batch, then: OnAnswer, now: float) -> None:
        self._unconfirmed_bytes += batch.weight
        if self._batches or not self._try_to_publish(topic, batch, then, now):
            self._batches = self._batches or deque()
            self._batches.append(partial(self._try_to_publish, topic, batch, then))
            self._context.scheduler.wake_at(self, now + RETRY_INTERVAL)

    def end_streams(self, streams: Iterable[tuple[str, int]]) -> None:
        for topic, stream in streams:
            self._core.publishing.end_stream(self._session, topic, stream, has_left=True)

    def submit(self, request: Request, then: OnAnswer, now: float) -> None:
        def reply(outcome: Outcome, now: float) -> None:
            is_latest = number is None or self._latest.get(number) is request
            if outcome.code in (Code.UNAVAILABLE, Code.FAILED) and is_latest:
                self._retry(attempt, now)
                return
            if number is not None and is_latest:
                del self._latest[number]
            is_outdated = outcome.code in (Code.UNAVAILABLE, Code.FAILED)
            then(DONE if is_outdated else (Code(outcome.code), outcome.text), now)

        def attempt(now: float) -> bool:
            if number is None or (self._connection and self._latest.get(number) is request):
                submit(self._core, self._session, request, reply, now)
            else:  # A later request, or the client's leaving, has overtaken it.
                then(DONE, now)
            return True

        subject = request.subscribe if isinstance(request, Join) else request
        number = subject.subscription if isinstance(subject, Subscribe | Unsubscribe) else None
        if number is not None:
            self._latest[number] = request
        attempt(now)

    def leave(self, reason: str, lifetime: float, now: float) -> None:
        core, session, connection, self._connection = self._core, self._session, self._connection, None
        self._requests = [each for each in self._requests if each != self._try_to_open]
        if connection is None:
            return
        connection.away_at = now
        for subscription in list(core.subscriptions.of(session).values()):
            if subscription.is_durable or subscription.is_member or not lifetime:
                core.subscriptions.remove(subscription, now)
        if core.sessions.by_name.get(session.name) is session:
            core.sessions.leave(session, reason, now)
        if core.subscriptions.of(session):
            self._offline.keep(session, now + lifetime)

    def close(self, may_repeat: bool, now: float) -> None:
        self._requests, self._batches = [], None
        self._context.scheduler.cancel_timer(self)
        self._core.topics.advertisements.withdraw_all(self._session)  # A will has made one.

    def poll(self, now: float) -> None:
        requests, self._requests = self._requests, []
        for attempt in requests:
            self._attempt(attempt, now)
        while self._batches and self._batches[0](now):
            self._batches.popleft()
        if self._batches:
            self._context.scheduler.wake_at(self, now + RETRY_INTERVAL)
        self._client.wake()

    def _attempt(self, attempt: Attempt, now: float) -> None:
        if not attempt(now):
            self._retry(attempt, now)

    def _retry(self, attempt: Attempt, now: float) -> None:
        self._requests.append(attempt)
        self._context.scheduler.wake_at(self, now + RETRY_INTERVAL)

    def _try_to_open(self, now: float) -> bool:
        core, session = self._core, self._session
        if core.log.read_problem(None):
            return False
        client, kept = (session.key_name, session.name), core.log.retained.get(self._topic, now)
        record, _ = record_in(kept.body if kept else b"")
        if not record:
            self._offline.discard(*client, now)
        if earlier := self._offline.peek(*client):
            earlier.instance, earlier.key, earlier.is_announced_away = session.instance, session.key, False
            session = earlier
        # The core leaves the subscriptions to `leave`, also when it expels the client.
        session.is_persistent, connection = True, _Connection(self._client, now)
        admitted = core.sessions.connect(session, connection, now)
        if isinstance(admitted, Code):
            self._client.on_expelled(admitted, now)
        else:
            self._offline.remove(*client)
            self._session, self._connection = session, connection
            self._client.on_opened(record, now)
        return True

    def _try_to_save(self, record: bytes, ttl: float | None, then: OnAnswer, now: float) -> bool:
        """Even a full disk takes a record that hardly grows, since its client has to read the backlog."""
        log, batch = self._core.log, record_batch(self._session.name, record, ttl, now)
        if record and (refusal := log.retained.refusal(self._topic, len(batch.body))):
            then(refusal, now)
            return True
        earlier = log.retained.get(self._topic, now)
        grows = record and (earlier is None or len(batch.body) > len(earlier.body) + SMALL_GROWTH)
        if grows and self.is_durable and log.append_problem(self._topic, len(batch.body)):
            return False
        log.retained.put(self._topic, batch)
        if self.is_durable:
            log.storage.when_written(partial(then, DONE))
        else:
            then(DONE, now)
        return True

    def _try_to_publish(self, topic: str, batch: Batch, then: OnAnswer, now: float) -> bool:
        """Answer once the batch is confirmed, or in a store, from which other brokers can get it later."""

        def on_confirmed(now: float) -> None:
            if self.is_busy:
                self._client.wake()
            self._unconfirmed_bytes -= batch.weight
            if answer != DONE or not self.is_durable:
                then(answer if receipt.code == Code.OK else (Code(receipt.code), ""), now)

        receipt = Receipt(on_confirmed)
        answer = self._core.publishing.publish(self._session, topic, batch, receipt, now)
        if answer[0] == Code.UNAVAILABLE:
            return False
        if answer == DONE and self.is_durable:
            written = Receipt(partial(then, DONE))
            self._core.log.hold_until_kept(written, topic, may_fail=False)
            written.release(now)
        receipt.release(now)
        return True


class _Connection:
    """The front end notices a silent client by MQTT's keep-alive, so the core never takes one for away."""

    round_trip = 0.0
    has_too_many_replies = False

    def __init__(self, client: Client, now: float) -> None:
        self.address = client.address
        self.opened_at = now
        self.away_at = NEVER
        self._client = client
        self._sink = client.sink

    @property
    def last_heard(self) -> float:
        return self._client.last_heard

    def offer(self, queue: DeliveryQueue) -> None:
        self._sink.offer(queue)

    def withdraw(self, queue: DeliveryQueue, now: float) -> None:
        self._sink.withdraw(queue, now)

    def is_responsive(self, now: float) -> bool:
        return self._sink.is_responsive(now)

    def has_made_room(self, queues: Iterable[DeliveryQueue]) -> bool:
        return self._sink.has_made_room(queues)

    def send_command(self, command: Command, now: float) -> Then:
        raise AssertionError("an MQTT client serves no command")

    def send_ring_view(self, view: bytes, now: float) -> None:
        raise AssertionError("in a ring, an MQTT session has another backend")

    def close(self, code: Code | None, now: float) -> None:
        self.away_at = now
        self._client.on_expelled(Code.UNAVAILABLE if code is None else code, now)

    def on_detached(self) -> None:
        """Do nothing, since the MQTT connection is closed by now."""
