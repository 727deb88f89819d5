"""Many bare connections share one socket here. They cost less than clients, so the broker sets the pace."""

import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing
from random import Random
from time import monotonic
from typing import Final

import trio

from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.runtime.trio.lifetime import in_background
from pubsub_udp.runtime.trio.ports import TrioUdpSocket
from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.credit import FIRST_CREDIT
from pubsub_udp.transport.dialer import Dialer
from pubsub_udp.transport.listener import LONGEST_KEEPALIVE
from pubsub_udp.transport.node import NEVER, Path, SendError, Transmit
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire.control import OUTCOME, REQUEST_CODECS, Close, Outcome, Request
from pubsub_udp.wire.datagram import connection_of
from pubsub_udp.wire.handshake import Cts, Rts
from pubsub_udp.wire.header import MAX_DATAGRAM, Kind

KINDS: Final = {codec.value_type: kind for kind, codec in REQUEST_CODECS.items()}
RANDOM: Final = Random()


class RawClient:
    """This acts as a client, or with `routing` as a broker, and does nothing unasked.

    Its keep-alive outlasts a trial.
    """

    def __init__(self, pool: "RawClientPool", routing: int = 0, mtu: int = MAX_DATAGRAM) -> None:
        instance, keepalive_ms = RANDOM.getrandbits(64), round(1000 * LONGEST_KEEPALIVE)
        rts = Rts(f"{instance:016x}", instance, keepalive_ms, FIRST_CREDIT, pool.socket.window, mtu)
        self.dialer = Dialer([pool.broker], rts._replace(routing=routing), self, RANDOM)
        self.outcomes: list[Outcome] = []
        self.has_heard = False
        self.is_mute = False  # If True, it only listens.
        self.timer_at = NEVER

    @property
    def connection(self) -> Connection:
        assert self.dialer.connection, "the broker has hung up"
        return self.dialer.connection

    @property
    def is_answered(self) -> bool:
        return bool(self.dialer.connection or self.dialer.last_refusal)

    def has_outcomes(self, count: int) -> bool:
        return len(self.outcomes) >= count

    def ask(self, request: Request) -> None:
        kind = KINDS[type(request)]
        self.connection.send_control(kind, REQUEST_CODECS[kind].encode(request), monotonic())

    def on_incoming(self, incoming: Incoming, now: float) -> None:
        if incoming.kind == Kind.MESSAGE:
            self.outcomes.append(OUTCOME.decode(incoming.body))

    def on_connected(self, connection: Connection, answer: Cts, now: float) -> None:
        pass

    def on_disconnected(self, now: float) -> None:
        pass

    def on_refused(self, reason: Close) -> None:
        raise AssertionError(f"the broker has refused for good: {reason}")


class RawClientPool:
    """This node is made of raw clients. It polls only those that have something to do."""

    def __init__(self, broker: str, socket: TrioUdpSocket) -> None:
        self.broker = parse_address(broker)
        self.socket = socket
        self._driver = TrioDriver(self, socket, self._on_serviced)
        self._serviced = trio.Event()
        self._by_connection: dict[int, RawClient] = {}
        self._busy: set[RawClient] = set()
        self._timers: list[tuple[float, int, RawClient]] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, broker: str) -> AsyncIterator["RawClientPool"]:
        with closing(TrioUdpSocket(("127.0.0.1", 0))) as socket:
            pool = cls(broker, socket)
            async with in_background(pool._driver.run):
                yield pool

    def wake(self, raw_clients: Iterable[RawClient]) -> None:
        self._busy.update(raw_clients)
        self._driver.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._serviced.wait()

    async def call(self, raw_clients: list[RawClient]) -> None:
        """Dial until each client is accepted or refused."""
        self.wake(raw_clients)
        waiting = raw_clients.copy()
        while waiting:
            await self.until(lambda: waiting[-1].is_answered)
            waiting.pop()

    def transmits_of(self, raw_client: RawClient) -> list[Transmit]:
        transmits = raw_client.dialer.poll(monotonic())
        for transmit in transmits:
            self._by_connection[connection_of(transmit.data)] = raw_client
        return transmits

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        if raw_client := self._by_connection.get(connection_of(data)):
            raw_client.dialer.receive(data, segment_size, path, now)
            raw_client.has_heard = True
            raw_client.is_mute |= (
                raw_client.dialer.last_refusal is not None
            )  # Mute a refused client, so that each refusal counts once.
            self._busy.add(raw_client)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        raise ConnectionError("the broker has died")

    def send_failed(self, error: SendError, now: float) -> None:
        raise ConnectionError(f"cannot send to the broker: {error.problem}")

    def poll(self, now: float) -> list[Transmit]:
        while self._timers and self._timers[0][0] <= now:
            due, _, raw_client = heapq.heappop(self._timers)
            if due == raw_client.timer_at:
                raw_client.timer_at = NEVER
                self._busy.add(raw_client)
        transmits = []
        while self._busy:
            if not (raw_client := self._busy.pop()).is_mute:
                transmits += self.transmits_of(raw_client)
                if (due := raw_client.dialer.deadline()) < raw_client.timer_at:
                    raw_client.timer_at = due
                    heapq.heappush(self._timers, (due, id(raw_client), raw_client))
        return transmits

    def deadline(self) -> float:
        return self._timers[0][0] if self._timers else NEVER

    def _on_serviced(self) -> None:
        self._serviced.set()
        self._serviced = trio.Event()
