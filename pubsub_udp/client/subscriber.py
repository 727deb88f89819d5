"""A client's subscriptions: makes them, makes them again after a reconnection, and sorts what arrives."""

from collections.abc import Sequence
from functools import partial
from typing import Final, NamedTuple

from pubsub_udp.client.checks import check_history
from pubsub_udp.client.inbox import Inbox, Release
from pubsub_udp.client.message import Gap
from pubsub_udp.client.outcomes import explain
from pubsub_udp.client.requests import Pending, Requests
from pubsub_udp.errors import InvalidArgument, MalformedPacket, PubSubError
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_pattern
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Incoming, cost
from pubsub_udp.wire.control import CREATION, GAP, Code, Outcome, Overflow, Subscribe, Unsubscribe
from pubsub_udp.wire.handshake import Cts
from pubsub_udp.wire.header import Kind

MAX_PATTERNS: Final = 10_000
CURSORS_SENT: Final = 1000  # they only spare traffic: the inbox discards a repeat of any stream


class Subscribed:
    """One subscription's state."""

    def __init__(self, terms: Subscribe, inbox: Inbox) -> None:
        self.number = terms.subscription
        self.patterns = terms.patterns
        self.inbox = inbox
        self.request: Pending | None = None
        self.failure: PubSubError | None = None
        self.confirmed_at: float | None = None
        self.confirmed_by: Cts | None = None
        self._terms = terms

    @property
    def title(self) -> str:
        return ", ".join(self.patterns)

    def make_request(self, request: int, now: float) -> Subscribe:
        standing_us = 0 if self.confirmed_at is None else max(1, int((now - self.confirmed_at) * 1e6))
        cursors = self.inbox.cursors.most_recent(CURSORS_SENT)
        return self._terms._replace(request=request, standing_us=standing_us, cursors=cursors)


class _Channel(NamedTuple):
    topic: str
    subscription: int
    release: Release


class Subscriber:
    def __init__(self, requests: Requests, changed: set[object]) -> None:
        self.subscriptions: dict[int, Subscribed] = {}
        self._requests = requests
        self._changed = changed
        self._last_number = 0
        self._channels: dict[int, _Channel] = {}
        self._broker: Cts | None = None

    def subscribe(
        self, patterns: Sequence[str], overflow: str, now: float, where: str | None = None, history: int = 0
    ) -> Subscribed:
        if not 1 <= len(patterns) <= MAX_PATTERNS:
            raise InvalidArgument(
                f"a subscription takes 1 to {MAX_PATTERNS:,} patterns, not {len(patterns):,}"
            )
        for pattern in patterns:
            self.check_pattern(pattern)
        if overflow not in ("wait", "drop"):
            raise InvalidArgument(f"overflow must be 'wait' or 'drop', not {overflow!r}")
        parse_filter(where)
        check_history(history)
        self._last_number += 1
        terms = Subscribe(0, self._last_number, tuple(dict.fromkeys(patterns)), Overflow[overflow.upper()])
        subscribed = Subscribed(terms._replace(where=where or "", history=history), Inbox(self._changed))
        self.subscriptions[subscribed.number] = subscribed
        self.ask_for(subscribed, now)
        return subscribed

    def unsubscribe(self, subscribed: Subscribed, now: float) -> Pending:
        self.subscriptions.pop(subscribed.number, None)
        if subscribed.request:
            self._requests.abandon(subscribed.request)
        subscribed.inbox.clear(now)
        self._changed.add(subscribed.inbox)
        return self._requests.submit(lambda request, _: Unsubscribe(request, subscribed.number), now)

    def check_pattern(self, pattern: str) -> None:
        check_pattern(pattern)

    def ask_for(self, subscribed: Subscribed, now: float) -> None:
        if subscribed.request is None or subscribed.request.outcome is not None:
            on_outcome = partial(self._on_outcome, subscribed)
            subscribed.request = self._requests.submit(subscribed.make_request, now, on_outcome)

    def attach(self, broker: Cts, now: float) -> None:
        self._broker = broker
        self._channels.clear()
        for subscribed in self.subscriptions.values():
            self.ask_for(subscribed, now)

    def on_record(self, incoming: Incoming, connection: Connection, now: float) -> None:
        channel = self._channels.get(incoming.channel)
        subscribed = self.subscriptions.get(channel.subscription) if channel else None
        if channel and subscribed and subscribed.confirmed_at is None:
            self._note_confirmed(subscribed, now)  # data can overtake the outcome, which may then be lost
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
            self._channels[incoming.channel] = _Channel(creation.name, creation.subscription, release)
        elif incoming.kind == Kind.END:
            self._channels.pop(incoming.channel, None)

    def _on_outcome(self, subscribed: Subscribed, outcome: Outcome, now: float) -> None:
        if outcome.code == Code.OK:
            self._note_confirmed(subscribed, now)
        else:
            subscribed.failure = explain(outcome, subscribed.title)
            del self.subscriptions[subscribed.number]
            self._changed.add(subscribed.inbox)

    def _note_confirmed(self, subscribed: Subscribed, now: float) -> None:
        before, broker = subscribed.confirmed_by, self._broker
        if before and broker and before.session != broker.session:
            # What the broker held for us is gone, and nobody can say whether that was anything.
            reason = "session expired" if before.incarnation == broker.incarnation else "broker restarted"
            subscribed.inbox.report(Gap(subscribed.title, None, reason, None))
        subscribed.confirmed_by = broker
        if subscribed.confirmed_at is None:
            subscribed.confirmed_at = now
