"""The subscriber makes a client's subscriptions, and puts what arrives into their inboxes.

After a reconnection it sends each subscription again with its inbox's cursors, so the broker resumes where
the client left off. If the broker has lost the session and cannot report gaps itself, the subscriber reports
a gap of unknown size.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.arguments import Unchecked
from pubsub_udp.client.checks import check_history, checked_expiry
from pubsub_udp.client.connection_pool import BrokerConnection
from pubsub_udp.client.consumer import Consumer
from pubsub_udp.client.groups.consumer import GroupConsumer
from pubsub_udp.client.groups.dead_letters import DeadLetters
from pubsub_udp.client.groups.inbox import GroupInbox
from pubsub_udp.client.groups.options import NO_GROUP, GroupOptions
from pubsub_udp.client.inbox import Inbox, Release
from pubsub_udp.client.message import Gap
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.requests import Members, PendingRequest, Requests, RequestTarget
from pubsub_udp.errors import InvalidArgument, MalformedPacket, PubSubError
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_pattern, spans_owners
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.node import NEVER, Logger
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.control import (
    CREATION,
    GAP,
    TRACE_TOPIC,
    Code,
    Join,
    Outcome,
    Overflow,
    SendRetained,
    Subscribe,
    Unsubscribe,
)
from pubsub_udp.wire.handshake import Cts, Routing
from pubsub_udp.wire.header import Kind

MAX_PATTERNS: Final = 10_000
CURSORS_SENT: Final = 1000  # Cursors only save traffic, since the inbox discards a repeat of any stream.
HISTORY_IS_NOT_STORED: Final = (
    "the history for the durable subscription %r is not in its broker's store, so a later client will not get"
    " what this one leaves unread; to have the past stored, use --since (since=) and brokers with --keep"
)


class SubscriptionState:
    def __init__(
        self,
        parameters: Subscribe,
        inbox: Inbox,
        consumer: Consumer | GroupConsumer | None,
        requests: Requests,
        join: Join | None,
        now: float,
    ) -> None:
        self.number = parameters.subscription
        self.patterns = parameters.patterns
        self.inbox = inbox
        self.request: PendingRequest | None = None
        self.failure: PubSubError | None = None
        self.confirmed_at: float | None = None
        self.confirmed_by: Cts | None = None
        self.consumer = consumer
        self.is_durable = bool(parameters.durable)
        needs_all = self.is_durable or join or any(map(spans_owners, parameters.patterns))
        self.to: RequestTarget = (
            Members.ANY
            if list(parameters.patterns) == [TRACE_TOPIC]
            else Members.ALL
            if needs_all
            else parameters.patterns
        )
        self._parameters = parameters
        self._requests = requests
        self._join = join
        self._made_at = now
        self._was_sent = False

    @property
    def title(self) -> str:
        return ", ".join(self.patterns)

    @property
    def may_lack_history(self) -> bool:
        """Return whether a change of the ring now could leave out some history.

        A member sends the history of only the topics that it owns when it is asked.
        """
        is_half_made = self._was_sent and self.confirmed_at is None
        has_a_past = self._parameters.starts_in_the_past or bool(self._parameters.retained)
        return is_half_made and has_a_past and not (self.is_durable or self._join)

    def renew(self, overflow: int, expiry_s: int) -> None:
        """Use these options whenever the subscription is sent from now on."""
        self._parameters = self._parameters._replace(overflow=overflow, expiry_s=expiry_s)

    def start_over(self, number: int, now: float) -> None:
        """Restart under a new number. The application does not have it yet, so it has taken no message."""
        self.number, self._was_sent = number, False
        self._parameters = self._parameters._replace(subscription=number)
        self.inbox.start_over(now)

    def make_request(self, request: int, now: float) -> Subscribe | Join:
        self._was_sent = True
        standing_us = 0 if self.confirmed_at is None else max(1, int((now - self.confirmed_at) * 1e6))
        cursors = self.inbox.cursors.most_recent(CURSORS_SENT)
        subscribe = self._parameters._replace(
            request=request, standing_us=standing_us, cursors=cursors, epoch=self._requests.epoch
        )
        if subscribe.since_us is not None:  # The time that it names grows older while the request waits.
            subscribe = subscribe._replace(since_us=subscribe.since_us + int((now - self._made_at) * 1e6))
        return self._join._replace(request=request, subscribe=subscribe) if self._join else subscribe


class _Channel(NamedTuple):
    topic: str
    subscription: int
    release: Release


class Subscriber:
    def __init__(
        self,
        requests: Requests,
        changed: set[object],
        log: Logger | None,
        check_pattern: Callable[[Unchecked], object] = check_pattern,
    ) -> None:
        self.subscriptions: dict[int, SubscriptionState] = {}
        self.group_consumers: dict[SubscriptionState, GroupConsumer] = {}
        self.poll_at = NEVER  # A group's consumer has something to send by then.
        self.dead_letters_for: Callable[[str], DeadLetters | None] = lambda topic: None
        self._requests = requests
        self._changed = changed
        self._log = log
        self._check_pattern = check_pattern
        self._last_number = 0
        self._channels: dict[BrokerConnection, dict[int, _Channel]] = {}

    def subscribe(
        self,
        patterns: Sequence[Unchecked],
        overflow: Unchecked,
        now: float,
        where: Unchecked = None,
        history: Unchecked = 0,
        durable: Unchecked = None,
        expiry: Unchecked = None,
        since: float | None = None,
        group_options: GroupOptions = NO_GROUP,
        retained: Unchecked = False,
    ) -> SubscriptionState:
        """`since` is how many seconds before now the subscription starts."""
        split: tuple[GroupOptions, Sequence[Unchecked]] = group_options.with_shared(patterns)
        group_options, patterns = split
        if not 1 <= len(patterns) <= MAX_PATTERNS:
            raise InvalidArgument(
                f"a subscription takes 1 to {MAX_PATTERNS:,} patterns, not {len(patterns):,}"
            )
        for pattern in patterns:
            self._check_pattern(pattern)
        if overflow not in ("wait", "drop"):
            raise InvalidArgument(f"overflow must be 'wait' or 'drop', not {overflow!r}")
        parse_filter(where)
        check_history(history)
        if retained and (history or since is not None):
            raise InvalidArgument("retained excludes history and since, which could give a message twice")
        if retained and group_options.needs_group:
            raise InvalidArgument("retained excludes a group and ack='manual'")
        expiry_s = checked_expiry(durable, expiry)
        self._last_number += 1
        parameters = Subscribe(
            0, self._last_number, tuple(dict.fromkeys(patterns)), Overflow[overflow.upper()]
        )
        parameters = parameters._replace(
            where=where or "", history=history, durable=durable or "", expiry_s=expiry_s
        )
        if since is not None:
            parameters = parameters._replace(since_us=int(since * 1e6))
        if retained:
            parameters = parameters._replace(retained=SendRetained.IF_NEW)
        return self._enter(self._new_state(parameters, group_options, now), now)

    def add(self, parameters: Subscribe, join: Join | None, inbox: Inbox, now: float) -> SubscriptionState:
        """Make a subscription whose caller empties the inbox, and tells the broker what is consumed.

        With a standing time, it resumes a subscription that an earlier client has made.
        """
        self._last_number += 1
        parameters = parameters._replace(subscription=self._last_number)
        subscribed = SubscriptionState(parameters, inbox, None, self._requests, join, now)
        subscribed.confirmed_at = now if parameters.standing_us else None
        return self._enter(subscribed, now)

    def _enter(self, subscribed: SubscriptionState, now: float) -> SubscriptionState:
        self.subscriptions[subscribed.number] = subscribed
        self.send_request(subscribed, now)
        return subscribed

    def unsubscribe(self, subscribed: SubscriptionState, now: float) -> PendingRequest:
        self.subscriptions.pop(subscribed.number, None)
        if subscribed.request:
            self._requests.abandon(subscribed.request)
        subscribed.inbox.clear(now)
        if consumer := self.group_consumers.pop(subscribed, None):
            consumer.leave(now)
        self._changed.add(subscribed.inbox)
        return self._withdraw(subscribed, now)

    def poll(self, now: float) -> None:
        """Send what the members of groups have settled."""
        for subscribed, consumer in list(self.group_consumers.items()):
            try:
                consumer.poll(now)
            except PubSubError as error:
                self._fail(subscribed, error, now)
        self.poll_at = min((each.send_at for each in self.group_consumers.values()), default=NEVER)

    def send_request(self, subscribed: SubscriptionState, now: float) -> None:
        if subscribed.request is None or subscribed.request.outcome is not None:
            on_outcome = partial(self._on_outcome, subscribed)
            subscribed.request = self._requests.submit(
                subscribed.make_request, subscribed.to, now, on_outcome
            )
            subscribed.request.is_for_one_view = True

    def attach(self, is_affected: Callable[[RequestTarget], bool], now: float) -> None:
        for subscribed in list(self.subscriptions.values()):
            if is_affected(subscribed.to):
                self.send_request(subscribed, now)

    def on_redirect(self, now: float) -> None:
        """Restart the subscriptions that may lack history.

        Each gets a new number, since live messages under the old one may have overtaken their history.
        """
        for subscribed in [each for each in self.subscriptions.values() if each.may_lack_history]:
            del self.subscriptions[subscribed.number]
            self._withdraw(subscribed, now)
            self._last_number += 1
            subscribed.start_over(self._last_number, now)
            self.subscriptions[subscribed.number] = subscribed

    def detach(self, broker: BrokerConnection) -> None:
        self._channels.pop(broker, None)

    def on_record(
        self, incoming: Incoming, broker: BrokerConnection, connection: Connection, now: float
    ) -> None:
        channels = self._channels.get(broker) or self._channels.setdefault(broker, {})
        channel = channels.get(incoming.channel)
        subscribed = self.subscriptions.get(channel.subscription) if channel else None
        # Data can overtake the outcome, which may then be lost, so data confirms the subscription too. In a
        # ring it does not, since it comes from only one member.
        if subscribed and subscribed.confirmed_at is None and broker.cts.routing != Routing.RING:
            self._note_confirmed(subscribed, broker.cts, now)
        if incoming.kind == Kind.PUBLICATION:
            try:
                if channel and subscribed:
                    subscribed.inbox.put_batch(
                        channel.topic, incoming.body, incoming.born, channel.release, now
                    )
                    return
            except MalformedPacket:
                connection.inbound.release(incoming.channel, cost(len(incoming.body)), now)
                raise
            connection.inbound.release(incoming.channel, cost(len(incoming.body)), now)
        elif incoming.kind == Kind.GAP and channel and subscribed:
            subscribed.inbox.put_gap(channel.topic, GAP.decode(incoming.body), now)
        elif incoming.kind == Kind.CREATION and channel is None:
            creation = CREATION.decode(incoming.body)
            release = partial(connection.inbound.release, incoming.channel)
            channels[incoming.channel] = _Channel(creation.name, creation.subscription, release)
        elif incoming.kind == Kind.END:
            channels.pop(incoming.channel, None)

    def _new_state(self, parameters: Subscribe, options: GroupOptions, now: float) -> SubscriptionState:
        requests, durable = self._requests, parameters.durable
        if (join := options.join_for(parameters)) is None:
            inbox = Inbox(self._changed, bool(durable))
            if durable and parameters.history and self._log:
                inbox.on_unlogged = partial(self._log.warning, HISTORY_IS_NOT_STORED, durable)
            consumer = Consumer(durable, inbox, requests) if durable else None
            return SubscriptionState(parameters, inbox, consumer, requests, None, now)
        is_manual = options.ack == "manual"
        dead_letters = self.dead_letters_for(join.dead_letter) if join.dead_letter else None
        inbox = GroupInbox(self._changed, is_manual, join.max_deliveries)
        member = GroupConsumer(join, is_manual, inbox, requests, dead_letters)
        subscribed = SubscriptionState(parameters, inbox, member, requests, join, now)
        self.group_consumers[subscribed] = member
        return subscribed

    def _fail(self, subscribed: SubscriptionState, error: PubSubError, now: float) -> None:
        subscribed.failure = error
        self.unsubscribe(subscribed, now)

    def _withdraw(self, subscribed: SubscriptionState, now: float) -> PendingRequest:
        number = subscribed.number
        return self._requests.submit(lambda request, _: Unsubscribe(request, number), Members.KNOWN, now)

    def _on_outcome(self, subscribed: SubscriptionState, outcome: Outcome, now: float) -> None:
        if outcome.code == Code.OK:
            if consumer := self.group_consumers.get(subscribed):
                consumer.on_joined()
            answered = subscribed.request.answers if subscribed.request else {}
            self._note_confirmed(subscribed, next((broker.cts for broker in answered), None), now)
        else:
            subscribed.failure = explain(outcome, subscribed.title)
            del self.subscriptions[subscribed.number]
            self.group_consumers.pop(subscribed, None)
            if self._requests.epoch:  # Other members of the ring may have accepted it.
                self._withdraw(subscribed, now)
            self._changed.add(subscribed.inbox)

    def _note_confirmed(self, subscribed: SubscriptionState, cts: Cts | None, now: float) -> None:
        before = subscribed.confirmed_by
        reports_gaps = cts is None or cts.tells_gaps or subscribed.is_durable
        if before and cts and before.session != cts.session and not reports_gaps:
            # What the broker held for us is gone, and nobody can say whether that was anything.
            reason = "session expired" if before.incarnation == cts.incarnation else "broker restarted"
            subscribed.inbox.report(Gap(subscribed.title, None, reason, None))
        subscribed.confirmed_by = cts
        if subscribed.confirmed_at is None:
            subscribed.confirmed_at = now
