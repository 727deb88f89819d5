"""Messages that will never be confirmed are kept here until the application has been told."""

from collections.abc import Container, Iterable
from typing import Final
from weakref import WeakSet

from pubsub_udp.client.outgoing_topic import OutgoingTopic
from pubsub_udp.client.stream import MESSAGE_OVERHEAD
from pubsub_udp.errors import Unconfirmed, UnconfirmedMessage

MAX_REFUSED_RECIPIENTS: Final = 1000
# A spooled topic keeps so many unreported failures in memory, with at most so many bytes in the earlier ones.
RECENT_FAILURES: Final = 100
RECENT_BYTES: Final = 1 << 20

Subject = tuple[str, str | None]  # a topic, and the recipient if only its messages failed


def unconfirmed(messages: list[UnconfirmedMessage], cause: str) -> Unconfirmed:
    amount = "1 message was" if len(messages) == 1 else f"{len(messages):,} messages were"
    return Unconfirmed(f"{amount} not confirmed: {cause}", messages)


class FlushMark:
    """A `flush` waits on this. It records how far each stream had come, and what failed up to there."""

    def __init__(self, streams: Iterable[OutgoingTopic], failures: dict[Unconfirmed, Subject]) -> None:
        self.limits = {stream: stream.published for stream in streams}
        self.waiting = list(self.limits)
        self.failures = failures

    def __bool__(self) -> bool:
        return bool(self.limits or self.failures)

    def is_passed(self, busy: Container[OutgoingTopic]) -> bool:
        """Return whether every message up to the mark has been confirmed or has failed."""
        while self.waiting:
            stream = self.waiting[-1]
            if stream in busy and stream.confirmed < self.limits[stream]:
                return False
            self.waiting.pop()
        return True


class Failures:
    def __init__(self) -> None:
        self._unreported: dict[Subject, dict[Unconfirmed, None]] = {}
        self._marks: WeakSet[FlushMark] = WeakSet()

    def __bool__(self) -> bool:
        return bool(self._unreported)

    def __contains__(self, subject: Subject) -> bool:
        return subject in self._unreported

    def mark(self, streams: Iterable[OutgoingTopic], topic: str | None = None) -> FlushMark:
        unreported = {each: subject for subject, errors in self._unreported.items() for each in errors}
        mark = FlushMark(
            streams, {each: subject for each, subject in unreported.items() if topic in (None, subject[0])}
        )
        self._marks.add(mark)
        return mark

    def add(self, stream: OutgoingTopic, recipient: str | None, error: Unconfirmed) -> None:
        """Record that the stream's oldest unconfirmed messages have failed.

        Every flush that waits for them gets the error.
        """
        self._unreported.setdefault((stream.topic, recipient), {})[error] = None
        self.tell_flushes(stream, recipient, error)

    def add_unsent(self, topic: str, error: Unconfirmed) -> None:
        """Record the failure of messages that were in no stream, so that no flush can be waiting for them."""
        self._unreported.setdefault((topic, None), {})[error] = None

    def add_recent(self, stream: OutgoingTopic, error: Unconfirmed) -> None:
        """Record a failure and forget the topic's oldest, for a spool, which keeps the messages itself."""
        errors = self._unreported.get((stream.topic, None), {})
        size = sum(map(_size_of, errors))
        while len(errors) >= RECENT_FAILURES or size > RECENT_BYTES:
            del errors[oldest := next(iter(errors))]
            size -= _size_of(oldest)
        self.add(stream, None, error)

    def tell_flushes(self, stream: OutgoingTopic, recipient: str | None, error: Unconfirmed) -> None:
        for mark in self._marks:
            if mark.limits.get(stream, 0) > stream.confirmed:
                mark.failures[error] = stream.topic, recipient

    def check(self, subject: Subject) -> None:
        """Raise the subject's earlier failures, before more is published that would fail in the same way."""
        if len(self._unreported) > MAX_REFUSED_RECIPIENTS:
            raise self.report(self.mark(()))
        if subject in self._unreported:
            raise _combined(list(self._unreported.pop(subject)))

    def report(self, mark: FlushMark, *further: Unconfirmed) -> Unconfirmed:
        """Return one error for all the mark's failures, and count them as reported."""
        for error, subject in mark.failures.items():
            self._unreported.get(subject, {}).pop(error, None)
            if not self._unreported.get(subject):
                self._unreported.pop(subject, None)
        return _combined([*mark.failures, *further])


def _size_of(error: Unconfirmed) -> int:
    return sum(len(message.payload) + MESSAGE_OVERHEAD for message in error.messages)


def _combined(errors: list[Unconfirmed]) -> Unconfirmed:
    more = f" (and {len(errors) - 1:,} more failure(s))" if len(errors) > 1 else ""
    return Unconfirmed(f"{errors[0]}{more}", [message for error in errors for message in error.messages])
