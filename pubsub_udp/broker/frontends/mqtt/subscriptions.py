"""Turns each of an MQTT client's topic filters into one subscription of the core.

In a session that outlives the broker, the subscription is durable. `$share/NAME/FILTER` joins a group.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Final

from pubsub_udp.broker.frontends.mqtt.backend import Backend
from pubsub_udp.broker.frontends.mqtt.codes import reason_for
from pubsub_udp.broker.frontends.mqtt.connection import MqttConnection
from pubsub_udp.broker.frontends.mqtt.state import NEVER_EXPIRES, FilterRecord, SessionState
from pubsub_udp.broker.receipt import DONE, Answer, OnAnswer, Receipt
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.names import SHARE_PREFIX, check_group, check_pattern, split_shared
from pubsub_udp.wire.control import (
    DELETE_DURABLE,
    Command,
    Join,
    Overflow,
    SendRetained,
    Settlement,
    Subscribe,
    Unsubscribe,
)
from pubsub_udp.wire.mqtt.packets import FilterRequest, PacketType, SubscriptionOptions, encode_filter_answer
from pubsub_udp.wire.mqtt.properties import OF_SUBSCRIBE, Property, decode_properties
from pubsub_udp.wire.mqtt.reasons import Reason, protocol_error

GAPS_TOPIC: Final = "$gaps"  # A client that subscribes to this is told of the messages that it will not get.
MAX_SUBSCRIPTIONS: Final = 10_000
GROUP_WINDOW: Final = 32  # A member of a shared subscription holds at most so many of its messages.
GROUP_ACK_TIMEOUT_MS: Final = 600_000
NAME_PREFIX_LENGTH: Final = 40  # So much of a client identifier fits into a durable subscription's name.


def ignore(answer: Answer, now: float) -> None:
    """Take the answer to a request whose failure needs no action."""


class Subscriptions:
    def __init__(self, connection: MqttConnection, name: str, state: SessionState, backend: Backend) -> None:
        self.by_number = {each.number: each for each in state.record.filters.values()}
        # These have been given their retained messages, and may not have delivered them. Each has the time.
        self.given_retained: dict[int, float] = {}
        self.is_for_bridge = False
        self.group_window = GROUP_WINDOW
        self.on_removed: Callable[[int], None] = lambda number: None
        self._connection = connection
        self._name = name
        self._state = state
        self._filters = state.record.filters
        self._backend = backend

    @property
    def to_gaps(self) -> FilterRecord | None:
        return self._filters.get(GAPS_TOPIC)

    def resume(self, on_refused: Callable[[FilterRecord, str], None], now: float) -> None:
        """Ask again for the session's subscriptions, which also checks them against its key's rights."""

        def on_answer(subscription: FilterRecord, answer: Answer, now: float) -> None:
            if answer != DONE and subscription.number in self.by_number:
                self._remove(subscription, now)
                on_refused(subscription, answer[1])

        for each in list(self._filters.values()):
            retained = SendRetained.ALWAYS if each.durable and each.owes_retained else None
            if each.owes_retained and not retained:  # They are still in its queues.
                self.given_retained[each.number] = now
            self._submit(each, partial(on_answer, each), now, retained, is_resuming=not retained)

    def renew(self, now: float) -> None:
        """Give the core the session's new expiry."""
        for each in self._filters.values():
            if each.durable or each.group:
                self._submit(each, ignore, now, is_resuming=True)

    def on_subscribe(self, request: FilterRequest, now: float) -> None:
        def on_answer(position: int, subscription: FilterRecord, answer: Answer, now: float) -> None:
            if answer != DONE:
                refuse(position, reason_for(answer[0], Reason.TOPIC_FILTER_INVALID), answer[1])
                if subscription.number in self.by_number:
                    self._remove(subscription, now)
            answered.release(now)

        def refuse(position: int, reason: Reason, text: str) -> None:
            codes[position] = reason
            problems.append(text)
            self._connection.log(reason.words, f"had a subscription refused: {text}")

        identifier = decode_properties(request.properties, OF_SUBSCRIBE).get(
            Property.SUBSCRIPTION_IDENTIFIER, 0
        )
        codes, problems = [0] * len(request.filters), list[str]()
        answered = Receipt(partial(self._answer, PacketType.SUBACK, request.packet_id, codes, problems))
        for position, (text, options) in enumerate(request.filters):
            if options.no_local and text.startswith(SHARE_PREFIX):
                raise protocol_error("a shared subscription cannot have No Local")
            if self.is_for_bridge:
                options = options._replace(
                    no_local=not text.startswith(SHARE_PREFIX), retain_as_published=True
                )
            is_new = text not in self._filters
            if is_new and len(self._filters) >= MAX_SUBSCRIPTIONS:
                refuse(
                    position, Reason.QUOTA_EXCEEDED, f"a session has at most {MAX_SUBSCRIPTIONS:,} filters"
                )
                continue
            try:
                subscription = self._add(text, options) if is_new else self._filters[text]
            except InvalidArgument as error:
                refuse(position, Reason.TOPIC_FILTER_INVALID, str(error))
                continue
            # A group gives a message to another member if one fails, and gaps may repeat. Both are QoS 1.
            most = 1 if subscription.group or text == GAPS_TOPIC else 2
            subscription.options = options._replace(qos=min(options.qos, most))
            subscription.identifier = identifier
            codes[position] = subscription.options.qos
            wants_retained = options.retain_handling == 0 or (options.retain_handling == 1 and is_new)
            retained = SendRetained.ALWAYS if wants_retained and not subscription.group else None
            if retained and not is_new:
                self.forget_retained({subscription.number})
            subscription.owes_retained |= bool(retained and self._state.expiry and text != GAPS_TOPIC)
            answered.hold()
            self._submit(subscription, partial(on_answer, position, subscription), now, retained)
        self._state.when_saved(answered.release, now)

    def forget_retained(self, numbers: Container[int]) -> None:
        """Forget which retained messages these subscriptions were sent."""
        sent_to = self._state.record.sent_to
        for key in [(number, stream) for number, stream in sent_to if stream < 0 and number in numbers]:
            del sent_to[key]

    def on_unsubscribe(self, request: FilterRequest, now: float) -> None:
        decode_properties(request.properties)
        codes: list[int] = []
        for text, _ in request.filters:
            codes.append(Reason.SUCCESS if text in self._filters else Reason.NO_SUBSCRIPTION_EXISTED)
            if subscription := self._filters.get(text):
                self._remove(subscription, now)
        self._state.when_saved(partial(self._answer, PacketType.UNSUBACK, request.packet_id, codes, []), now)

    def discard(self, subscription: FilterRecord, was_persistent: bool, now: float) -> None:
        """End a subscription at the core, with all that is kept for it."""

        def leave(answer: Answer, now: float) -> None:
            self._backend.submit(Unsubscribe(0, subscription.number), ignore, now)
            if subscription.durable:
                self._backend.submit(Command(0, DELETE_DURABLE, subscription.durable.encode()), ignore, now)

        if subscription.group and was_persistent:  # The group has to learn that this member will not return.
            self._backend.submit(
                self._join(subscription, Subscribe(0, subscription.number, [subscription.pattern])),
                leave,
                now,
            )
        elif subscription.text != GAPS_TOPIC:
            leave(DONE, now)

    def _add(self, text: str, options: SubscriptionOptions) -> FilterRecord:
        group, pattern = split_shared(text)
        check_pattern(pattern)
        if group is not None:
            check_group(group)
        record = self._state.record
        record.last_number += 1
        subscription = self._filters[text] = FilterRecord(
            text, record.last_number, pattern, options, 0, group or ""
        )
        if self._state.is_stored and not group and not pattern.startswith("$"):
            subscription.durable = (
                f"mqtt/{self._name[:NAME_PREFIX_LENGTH]}/{record.id:016x}/{subscription.number}"
            )
        self.by_number[subscription.number] = subscription
        return subscription

    def _remove(self, subscription: FilterRecord, now: float) -> None:
        del self._filters[subscription.text], self.by_number[subscription.number]
        self.given_retained.pop(subscription.number, None)
        self.on_removed(subscription.number)
        self.discard(subscription, self._state.expiry > 0, now)

    def _submit(
        self,
        subscription: FilterRecord,
        then: OnAnswer,
        now: float,
        retained: SendRetained | None = None,
        is_resuming: bool = False,
    ) -> None:
        def on_joined(answer: Answer, now: float) -> None:
            if answer == DONE:
                self._backend.submit(Settlement(0, subscription.number, self.group_window), ignore, now)
            then(answer, now)

        def on_subscribed(answer: Answer, now: float) -> None:
            if retained and subscription.owes_retained and subscription.number in self.by_number:
                self.given_retained[subscription.number] = now
            then(answer, now)

        expiry = self._state.expiry
        if subscription.durable:  # For the core, 0 means no expiry.
            expiry = 0 if expiry == NEVER_EXPIRES else max(1, expiry)
        if retained:
            self.given_retained.pop(subscription.number, None)
        request = Subscribe(
            0,
            subscription.number,
            [subscription.pattern],
            Overflow.WAIT if subscription.options.qos else Overflow.DROP,
            standing_us=int(is_resuming and bool(subscription.durable)),
            durable=subscription.durable,
            expiry_s=expiry,
            retained=retained,
        )
        if subscription.text == GAPS_TOPIC:
            then(DONE, now)
        elif subscription.group:
            self._backend.submit(self._join(subscription, request), on_joined, now)
        else:
            self._backend.submit(request, on_subscribed, now)

    def _join(self, subscription: FilterRecord, request: Subscribe) -> Join:
        """Members of any QoS share the group's queue, so it never drops for the sake of one of them."""
        request = request._replace(overflow=Overflow.WAIT)
        return Join(request, subscription.group, False, self.group_window, GROUP_ACK_TIMEOUT_MS)

    def _answer(
        self, kind: PacketType, packet_id: int, codes: list[int], problems: list[str], now: float
    ) -> None:
        connection = self._connection
        properties = connection.reason_string(problems[0], other_bytes=len(codes)) if problems else b""
        connection.send(encode_filter_answer(connection.version, kind, packet_id, codes, properties), now)
