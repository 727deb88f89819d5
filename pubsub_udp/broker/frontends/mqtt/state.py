"""Holds what MQTT calls the session state, apart from the messages, which wait in queues and logs.

A persistent session's record is kept as a retained message on a topic of the session's own. So a store writes
it, a ring replicates it, and its time to live is the session's expiry.
"""

from collections.abc import Callable
from typing import Annotated, Final

from msgspec import Meta, MsgspecError, Struct, field, msgpack

from pubsub_udp.broker.frontends.mqtt.backend import Backend
from pubsub_udp.broker.receipt import DONE, Answer, Then
from pubsub_udp.matching.names import check_name, check_pattern
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.batch import MAX_INDEX
from pubsub_udp.wire.mqtt.packets import SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import MAX_VARIABLE_INTEGER

NEVER_EXPIRES: Final = 0xFFFF_FFFF
# A crash leaves no time to say when the client was last there. So the record of a connected client gets a
# longer life, by its expiry but within these bounds, and is saved again before that margin is used up.
SHORTEST_MARGIN: Final = 60.0
LONGEST_MARGIN: Final = 3600.0
MAX_RESUMED: Final = 30_000  # A record with more messages in flight could leave no packet identifier free.
MAX_AFTER_SAVE: Final = 4096  # The client is not read while more answers wait for a save.

_Number = Annotated[int, Meta(ge=0, lt=1 << 31)]
_PacketId = Annotated[int, Meta(ge=1, lt=1 << 16)]


class FilterRecord(Struct, array_like=True, gc=False, eq=False):
    """This is one of the client's subscriptions."""

    text: str  # as the client wrote it
    number: _Number  # the core's
    pattern: str
    options: SubscriptionOptions
    identifier: Annotated[int, Meta(ge=0, le=MAX_VARIABLE_INTEGER)] = 0
    group: str = ""
    durable: str = ""
    owes_retained: bool = False  # No log has the retained messages, so a new connection asks for them again.


class InFlight(Struct, array_like=True, gc=False):
    """This message has been sent to the client with a packet identifier, and its exchange is not complete."""

    subscription: int
    stream: int  # It is negative for a retained message, and 0 for one that is never sent again by its id.
    index: int
    qos: Annotated[int, Meta(ge=1, le=2)]
    also_for: tuple[int, ...] = ()  # These overlapping subscriptions share the copy.
    is_released: bool = False  # The client has it, and is owed a PUBREL.


class SessionRecord(Struct, array_like=True):
    """Stores hold this, so a new field goes at the end and needs a default."""

    id: int  # It is random, and tells the session's durable subscriptions from those of an earlier one.
    last_number: _Number = 0
    filters: dict[str, FilterRecord] = field(default_factory=dict)
    # These are the QoS 2 messages that the client has not released, by packet identifier. Each has its
    # stream's salt and its index until it is confirmed, so that a second sending is known for a repeat.
    received: dict[int, tuple[int, int] | None] = field(default_factory=dict)
    in_flight: Annotated[dict[_PacketId, InFlight], Meta(max_length=MAX_RESUMED)] = field(
        default_factory=dict
    )
    # These are the last indices that were sent, by subscription and stream, until their offsets are
    # committed.
    sent_to: dict[tuple[int, int], int] = field(default_factory=dict)
    # This identifies the store's last loss of writes that the client knows of. It is None while the client
    # may have missed the CONNACK which said that no session was present.
    last_loss: bytes | None = b""

    def forget_exchanges(self) -> None:
        """Forget all packet identifiers, for a record that may have gone back to an earlier state.

        The client may have used them for other messages since, which would be dropped as repeats.
        """
        self.received, self.in_flight, self.sent_to = {}, {}, {}


def decode_record(encoded: bytes) -> SessionRecord | None:
    """Return the record, or None for a faulty one. In a ring, a native client could have written it."""
    try:
        record = msgpack.decode(encoded, type=SessionRecord)
        for each in record.filters.values():
            for name in filter(None, (each.group, each.durable)):
                check_name(name, "name")
            check_pattern(each.pattern)
    except (MsgspecError, ValueError, RecursionError):
        return None
    filters = record.filters
    numbers = {
        each.number for text, each in filters.items() if text == each.text and each.options.qos in range(3)
    }
    positions = (each for position in record.received.values() for each in position or ())
    is_sound = len(numbers) == len(filters) and max(numbers, default=0) <= record.last_number
    return record if is_sound and all(0 < each < MAX_INDEX for each in positions) else None


class SessionState:
    def __init__(
        self, record: SessionRecord, expiry: int, backend: Backend, on_saved: Callable[[Answer, float], None]
    ) -> None:
        self.record = record
        self.expiry = expiry  # With 0 the session ends with its connection.
        self.is_stored = expiry > 0 and backend.is_durable  # Its changes have to outlive a crash.
        self.refresh_at = NEVER
        # The last confirmed record, or one that is being saved, has messages that the client may send again.
        self.expects_repeats = False
        self._backend = backend
        self._on_saved = on_saved
        self._after_save: list[Then] = []
        self._is_saving = False

    @property
    def is_saved(self) -> bool:
        return not self._after_save and not self._is_saving

    @property
    def is_busy(self) -> bool:
        return len(self._after_save) > MAX_AFTER_SAVE

    def note_present(self, last_loss: bytes, now: float) -> None:
        """Let the next CONNACK say that the session is present, unless the store loses writes again."""
        self.record.last_loss = last_loss
        self.save_soon(now)

    def save_soon(self, now: float) -> None:
        self.when_saved(lambda now: None, now)

    def when_saved(self, then: Then, now: float) -> None:
        """Call `then` once a crash can no longer undo the record's changes so far."""
        if self.is_stored:
            self._after_save.append(then)
        else:
            then(now)

    def flush(self, now: float) -> None:
        """Start to save. One save is under way at a time, and the next has all that has changed meanwhile."""
        if (self._after_save or now >= self.refresh_at) and not self._is_saving:
            margin = min(max(self.expiry, SHORTEST_MARGIN), LONGEST_MARGIN)
            self.refresh_at = NEVER if self.expiry == NEVER_EXPIRES else now + margin / 2
            self._save(msgpack.encode(self.record), margin, now)

    def save_final(self, now: float) -> None:
        """Save the record of a client that has left, or remove it if the session has ended."""
        self.refresh_at = NEVER
        self._save(msgpack.encode(self.record) if self.expiry else b"", 0.0, now)

    def _save(self, encoded: bytes, margin: float, now: float) -> None:
        def on_answer(answer: Answer, now: float) -> None:
            self._is_saving = False
            if answer == DONE:
                self.expects_repeats = has_unanswered
            self._on_saved(answer, now)
            for then in waiting if answer == DONE else ():
                then(now)

        has_unanswered = bool(encoded) and any(self.record.received.values())
        self.expects_repeats |= has_unanswered
        waiting, self._after_save, self._is_saving = self._after_save, [], True
        ttl = None if self.expiry in (0, NEVER_EXPIRES) else self.expiry + margin
        self._backend.save(encoded, ttl, on_answer, now)
