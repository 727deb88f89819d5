"""Makes an MQTT session a client of the ring, since each member has only a share of the topics.

The session gets a native client of its own, with its name and its key, which follows the ring's views as any
other does. So the owners check its rights, and a second connection under its name replaces it at any member.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Final

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.frontends.mqtt.backend import Client, record_batch
from pubsub_udp.broker.receipt import DONE, Answer, OnAnswer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.session_topics import record_in, session_topic
from pubsub_udp.client.batch_publisher import BatchPublisher, OnOutcome
from pubsub_udp.client.requests import Members, PendingRequest, RequestTarget
from pubsub_udp.client.settings import ClientSettings
from pubsub_udp.client.subscriber import SubscriptionState
from pubsub_udp.client.windowed import WindowedClient
from pubsub_udp.node.ring_inbox import RingInbox
from pubsub_udp.node.session_clients import SessionClients
from pubsub_udp.wire import control
from pubsub_udp.wire.batch import stream_id
from pubsub_udp.wire.control import (
    Code,
    Command,
    Consumed,
    Join,
    Outcome,
    Request,
    Settlement,
    Subscribe,
    Unsubscribe,
)

KEEPALIVE: Final = 5.0  # Members tell of each other's failure, so this may be long.
CLOSE_TIME: Final = 2.0
FIRST_INDEX_BITS: Final = 40


class _Unlogged:
    """Each member logs the ring's changes once, so its clients need not."""

    def info(self, text: str, /, *values: object) -> None:
        pass

    warning = error = info


class RingBackend:
    is_durable = True
    node: WindowedClient
    has_failed: bool

    def __init__(self, clients: SessionClients, session: Session, client: Client) -> None:
        self._clients = clients
        self._client = client
        self._name = session.name
        self._secret = session.key.secret if session.key else None
        self._dial()
        self._topic = session_topic(session.key_name, session.name)
        self._salt = clients.random.getrandbits(64)
        self._kept_index = 0  # This is the index of the record that was last read or confirmed.
        self._saved_index = 0
        self._subscriptions: dict[int, SubscriptionState] = {}  # by the session's number
        self._unanswered: dict[SubscriptionState, OnAnswer] = {}
        self._waiting: deque[tuple[str, int, Batch, OnOutcome]] = deque()
        self._repeated = 0  # So many requests for subscriptions that exist are unanswered.
        self._ends_well = False
        self._gone_at: float | None = None

    @property
    def is_busy(self) -> bool:
        """Hold the client's packets back until its subscriptions stand, so they get its next messages."""
        return bool(self._unanswered or self._repeated)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._publisher.busy or self.node.requests.pending)

    def unavailable_reason(self, now: float) -> str | None:
        return self.node.unavailability.reason(now)

    def open(self, now: float) -> None:
        def on_outcome(outcome: Outcome, now: float) -> None:
            if outcome.code == Code.OK:
                record, self._kept_index = record_in(outcome.body)
                # A new record starts at random, so that it is not mistaken for one that was removed.
                self._saved_index = self._kept_index or self._clients.random.getrandbits(FIRST_INDEX_BITS)
                self._client.on_opened(record, now)
            else:
                self._client.on_expelled(Code(outcome.code), now)

        self._request(lambda: Command(0, control.READ_SESSION), [self._topic], on_outcome, now)

    def save(self, record: bytes, ttl: float | None, then: OnAnswer, now: float) -> None:
        def on_answer(answer: Answer, now: float) -> None:
            if answer == DONE:
                self._kept_index = index if record else 0
            self.has_failed |= answer[0] == Code.REPLACED
            then(answer, now)

        index = self._saved_index = self._saved_index + 1
        stream = stream_id(self._salt, self._name.encode(), self._topic)
        batch = record_batch(self._name, record, ttl, now, stream, index, self._kept_index)
        self.publish(self._topic, self._salt, batch, on_answer, now)

    def publish(self, topic: str, salt: int, batch: Batch, then: OnAnswer, now: float) -> None:
        self._waiting.append((topic, salt, batch, self._answering(then)))
        self._clients.wake(self)

    def end_streams(self, streams: Iterable[tuple[str, int]]) -> None:
        """Do nothing, since the goodbye ends them."""

    def submit(self, request: Request, then: OnAnswer, now: float) -> None:
        requests = self.node.requests
        self._clients.wake(self)
        match request:
            case Subscribe():
                self._subscribe(request, None, then, now)
            case Join():
                self._subscribe(request.subscribe, request, then, now)
            case Unsubscribe():
                self._unsubscribe(request.subscription, now)
                then(DONE, now)
            case Consumed():
                topics = [mark.topic for mark in request.marks]
                pending = self._request(
                    lambda: request._replace(epoch=requests.epoch), topics, self._answering(then), now
                )
                pending.is_for_one_view = True
            case Settlement() if subscribed := self._subscriptions.get(request.subscription):
                settlement = request._replace(subscription=subscribed.number)
                self._request(lambda: settlement, Members.KNOWN, self._answering(then), now)
            case Settlement():  # Its subscription has ended.
                then(DONE, now)
            case Command():
                self.node.command(request.name, request.argument, now).on_outcome = self._answering(then)

    def leave(self, reason: str, lifetime: float, now: float) -> None:
        """Keep the name until the will is settled. If the client returns at another member, that ends it."""
        self._ends_well = reason == "closed"
        if self.node.refusal and self.node.refusal.code == Code.EVICTED:  # Its will and record need a client.
            self._subscriptions, self._unanswered, self._repeated = {}, {}, 0
            self._waiting.clear()
            self._dial()
        for number in list(self._subscriptions):
            self._unsubscribe(number, now)
        self._clients.wake(self)

    def close(self, may_repeat: bool, now: float) -> None:
        """Leave without a goodbye if a batch may come again, so that its owner will know the repeat."""
        self._gone_at = now if may_repeat else now + CLOSE_TIME
        if not may_repeat:
            self.node.close(now, failed=not self._ends_well)
        self._clients.wake(self)

    def poll(self, now: float) -> None:
        node = self.node
        if self._gone_at is not None:
            if now < self._gone_at:
                self._clients.run(self, self._gone_at, now)
            if now >= self._gone_at or node.is_closed:
                self._clients.remove(self)
            return
        if node.refusal and not self.has_failed:
            self.has_failed = True
            self._client.on_expelled(Code(node.refusal.code), now)
        if node.refusal and node.refusal.code == Code.REPLACED:
            return  # The node would say goodbye to the other members at once, which is for `close` to decide.
        if self._unanswered:
            self._answer_subscriptions(now)
        if len(node.subscriber.subscriptions) < len(self._subscriptions):  # Its key's rights have changed.
            self._client.on_expelled(Code.UNAVAILABLE, now)
        while self._waiting and self._hand_over(*self._waiting[0], now):
            self._waiting.popleft()
        node.changed.clear()
        self._clients.run(self, None, now)

    def _dial(self) -> None:
        clients, self.has_failed = self._clients, False
        member = clients.settings  # The client's datagrams cross the links between the members.
        settings = ClientSettings(
            name=self._name,
            keepalive=max(KEEPALIVE, member.peer_keepalive),
            link=member.link,
            secret=self._secret,
            mtu=member.mtu,
        )
        self._publisher = BatchPublisher(self._name, clients.random, set())
        self.node = WindowedClient(
            settings, [clients.seed], clients.window, clients.random, _Unlogged(), publisher=self._publisher
        )

    def _hand_over(self, topic: str, salt: int, batch: Batch, then: OnOutcome, now: float) -> bool:
        return self._publisher.add(topic, salt, batch.body, batch.head.last, then, now)

    def on_received(self) -> None:
        self._clients.wake(self)
        self._client.wake()

    def _answering(self, then: OnAnswer) -> OnOutcome:
        return lambda outcome, now: then((Code(outcome.code), outcome.text), now)

    def _request(
        self, make: Callable[[], Request], to: RequestTarget, then: OnOutcome, now: float
    ) -> PendingRequest:
        self._clients.wake(self)
        return self.node.requests.submit(lambda number, _: make()._replace(request=number), to, now, then)

    def _subscribe(self, parameters: Subscribe, join: Join | None, then: OnAnswer, now: float) -> None:
        def on_repeated(outcome: Outcome, now: float) -> None:
            self._repeated -= 1
            self._answering(then)(outcome, now)

        def make_again() -> Request:
            assert subscribed
            again = parameters._replace(subscription=subscribed.number, epoch=self.node.requests.epoch)
            return join._replace(subscribe=again) if join else again

        if subscribed := self._subscriptions.get(parameters.subscription):
            subscribed.renew(parameters.overflow, parameters.expiry_s)
            self._repeated += 1
            pending = self._request(make_again, subscribed.to, on_repeated, now)
            pending.is_for_one_view = True
            return
        inbox = RingInbox(
            parameters.subscription, bool(parameters.durable), join is not None, self._client.sink
        )
        added = self._subscriptions[parameters.subscription] = self.node.subscriber.add(
            parameters, join, inbox, now
        )
        self._unanswered[added] = then

    def _answer_subscriptions(self, now: float) -> None:
        for subscribed in list(self._unanswered):
            if (
                subscribed in self._unanswered
                and subscribed.request
                and (outcome := subscribed.request.outcome)
            ):
                self._answering(self._unanswered.pop(subscribed))(outcome, now)
                self._client.wake()

    def _unsubscribe(self, number: int, now: float) -> None:
        if subscribed := self._subscriptions.pop(number, None):
            self.node.subscriber.unsubscribe(subscribed, now)
            if then := self._unanswered.pop(subscribed, None):
                then(DONE, now)
