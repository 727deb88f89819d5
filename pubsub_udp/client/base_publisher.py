"""This is what a publisher does whether its messages wait in memory or in a spool.

It gives each topic a channel of the connection to the topic's owner, moves it when the owner changes, and
tells a flush when the messages before it are confirmed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, Generic, TypeVar

from mypy_extensions import mypyc_attr

from pubsub_udp.arguments import Unchecked
from pubsub_udp.client.failures import Failures, FlushMark
from pubsub_udp.client.outgoing_topic import OutgoingTopic
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.matching.filters import Filter
from pubsub_udp.matching.names import check_topic
from pubsub_udp.transport.connection import Connection
from pubsub_udp.wire.control import CREATION, Code, Outcome
from pubsub_udp.wire.handshake import Capability

S = TypeVar("S", bound=OutgoingTopic)


@mypyc_attr(allow_interpreted_subclasses=True)
class BasePublisher(ABC, Generic[S]):
    def __init__(self, random: Random, changed: set[object]) -> None:
        self.busy: dict[S, None] = {}  # the streams with anything unconfirmed
        self.confirmations = 0
        self._random = random
        self._changed = changed
        self._streams: dict[str, S] = {}
        self._by_channel: dict[tuple[Connection, int], S] = {}
        self._failures = Failures()
        self._advertised: dict[str, tuple[Sequence[Filter], bool]] = {}
        self._paused: dict[str, int] = {}
        self.connection_for: Callable[[str], Connection | None] = lambda topic: None
        self._refused: dict[S, None] = {}  # the streams that wait for a retry

    @property
    def spooled(self) -> int:
        """Return how many messages wait on a disk."""
        return 0

    @abstractmethod
    def publish(
        self,
        topic: Unchecked,
        payload: Unchecked,
        attributes: Unchecked,
        now: float,
        ttl: Unchecked = None,
        to: Unchecked = None,
        retain: Unchecked = False,
    ) -> bool:
        """Take the message, and return False if it has to wait for room."""

    @abstractmethod
    def on_outcome(self, connection: Connection, channel: int, outcome: Outcome, now: float) -> None:
        """Take the broker's confirmation or refusal on a channel."""

    @abstractmethod
    def reroute(self, now: float) -> None:
        """Move each stream to its topic's current connection, and send what was waiting for one."""

    @abstractmethod
    def give_up(self, mark: FlushMark, cause: str) -> Unconfirmed:
        """Return the error for a flush that cannot go on. The unconfirmed messages stay queued."""

    def restrict(self, topic: str, filters: Sequence[Filter], has_strength: bool) -> None:
        if filters:
            self._advertised[topic] = filters, has_strength
        else:
            self._advertised.pop(topic, None)
        if stream := self._streams.get(topic):
            self._apply_advertisement(stream)

    def pause(self, topic: str) -> None:
        self._paused[topic] = self._paused.get(topic, 0) + 1

    def resume(self, topic: str) -> None:
        self._paused[topic] -= 1
        if not self._paused[topic]:
            del self._paused[topic]
        stream = self._streams.get(topic)
        if stream and stream in self.busy:
            self._wake(stream)

    def mark(self, topic: str | None = None) -> FlushMark:
        return self._failures.mark([stream for stream in self.busy if topic in (None, stream.topic)], topic)

    def reached(self, mark: FlushMark) -> bool:
        """Return whether all messages up to the mark are confirmed.

        Raise `Unconfirmed` if some have failed.
        """
        if not mark.is_passed(self.busy):
            return False
        if mark.failures:
            raise self._failures.report(mark)
        return True

    def progress(self) -> tuple[int, int, float]:
        """Return a value that keeps changing for as long as it makes sense to wait for confirmation."""
        moving = [(each.channel, each.connection) for each in self.busy if not each.is_refused]
        ways = [(channel, connection) for channel, connection in moving if channel and connection]
        # A broker delays an acknowledged batch's confirmation only for a subscriber that takes data.
        heard_at = max(
            (connection.last_heard for channel, connection in ways if not channel.has_unacked), default=0.0
        )
        return self.confirmations, sum(channel.acked_bytes for channel, _ in ways), heard_at

    @property
    def is_settled(self) -> bool:
        return not self.busy and not self._failures

    def detach(self, connection: Connection) -> None:
        for key in [each for each in self._by_channel if each[0] is connection]:
            stream = self._by_channel.pop(key)
            stream.channel = stream.connection = None
            stream.rewind()

    def check_topic(self, topic: Unchecked) -> None:
        check_topic(topic)

    def _retain_refusal(self, topic: str) -> Outcome | None:
        """Return a refusal if the topic's broker would deliver a message without retaining it."""
        connection = self.connection_for(topic)
        if connection is None or connection.parameters.capabilities & Capability.RETAINED:
            return None
        return Outcome(
            0, Code.UNSUPPORTED, b"it is of an older release, without retained messages; upgrade it"
        )

    def _leave_old_connections(self, now: float) -> None:
        for stream in list(self._by_channel.values()):
            if stream.connection is not self.connection_for(stream.topic):
                self._end_channel(stream, now)
                stream.rewind()
        self._refused.clear()

    def _apply_advertisement(self, stream: S) -> None:
        stream.restrict(*self._advertised.get(stream.topic, ((), False)))

    def _wake(self, stream: S) -> None:
        if stream.topic in self._paused or stream in self._refused:
            return
        if stream.channel and stream.connection:
            stream.connection.outbound.wake(stream.channel)
        elif connection := self.connection_for(stream.topic):
            stream.connection = connection
            stream.channel = connection.outbound.open_channel(
                stream, CREATION.encode(stream.creation), stream.nice
            )
            self._by_channel[connection, stream.channel.number] = stream

    def _retire(self, stream: S, now: float) -> None:
        del self._streams[stream.topic]
        self.busy.pop(stream, None)
        self._end_channel(stream, now)

    def _end_channel(self, stream: S, now: float) -> None:
        if stream.channel and stream.connection:
            del self._by_channel[stream.connection, stream.channel.number]
            stream.connection.outbound.end_channel(stream.channel, now)
            stream.channel = stream.connection = None


AnyPublisher = BasePublisher[Any]
