"""The broker as a node: both dialects on one port, over one exchange."""

from random import Random
from typing import Final

from pubsub_udp.broker.classic import ClassicAdapter
from pubsub_udp.broker.exchange import Exchange
from pubsub_udp.broker.sessions import Sessions
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.node import Log, Path, Transmit
from pubsub_udp.wire.datagram import is_windowed, segments

REVIEW_INTERVAL: Final = 0.5


class BrokerCore:
    def __init__(self, settings: BrokerSettings, window: int, random: Random, log: Log) -> None:
        """`window` is how many datagrams the socket can hold."""
        self.exchange = Exchange(settings)
        self.sessions = Sessions(self.exchange, window, random, log)
        self.listener = self.sessions.listener
        self.classic = ClassicAdapter(self.exchange, random, log)
        self._review_at = 0.0

    def stop_accepting(self) -> None:
        """Confirms nothing more, so that publishers keep their messages for the next broker."""
        self.exchange.accepting = False

    def is_drained(self, now: float) -> bool:
        """Whether every subscriber that is present has all that was confirmed."""
        waiting = (self.sessions.by_name[each.client] for each in self.exchange.backlog.subscriptions)
        return self.classic.is_idle and all(session.away_at <= now for session in waiting)

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        if is_windowed(data):
            self.listener.receive(data, segment_size, path, now)
            return
        for datagram in segments(data, segment_size):
            try:
                if is_windowed(datagram):
                    self.listener.receive(datagram, segment_size, path, now)
                else:
                    self.classic.receive(datagram, path, now)
            except MalformedPacket:
                self.listener.drops.malformed += 1

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self.listener.unreachable(start_of_datagram, now)

    def poll(self, now: float) -> list[Transmit]:
        if now >= self._review_at:
            self._review_at = now + REVIEW_INTERVAL
            self.exchange.review(now)
            self.sessions.review(now)
        return self.listener.poll(now) + self.classic.poll(now)

    def deadline(self) -> float:
        return min(self._review_at, self.listener.deadline(), self.classic.deadline())
