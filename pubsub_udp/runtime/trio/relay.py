"""The relay makes a bad link between real sockets, with the simulator's fault model."""

import heapq
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from itertools import count
from random import Random
from typing import Final

import trio

from pubsub_udp.errors import AddressUnavailable, InvalidArgument
from pubsub_udp.runtime import addresses
from pubsub_udp.runtime.lookup import resolve
from pubsub_udp.runtime.recorder import FilePath
from pubsub_udp.runtime.resolver import Resolver
from pubsub_udp.runtime.rotation import Rotation
from pubsub_udp.runtime.sockets import open_socket, rotate_capture
from pubsub_udp.runtime.trio.driver import TrioDriver
from pubsub_udp.runtime.trio.event_loop import TrioLoop
from pubsub_udp.runtime.trio.lifetime import background_tasks
from pubsub_udp.runtime.trio.ports import TrioUdpSocket
from pubsub_udp.sim.faults import Faults, FaultyLink
from pubsub_udp.transport.destination import Destination
from pubsub_udp.transport.node import NEVER, Address, Path, SendError, Transmit, format_address, same_address
from pubsub_udp.transport.send_errors import SendErrors
from pubsub_udp.wire.datagram import segments

log = logging.getLogger("pubsub_udp")

MAX_CLIENTS: Final = 500  # Each client needs a socket, and a process may usually have 1,024.
MAX_HELD: Final = 100_000  # datagrams, for each socket
LOOK_UP_AFTER: Final = 2.0  # of silence from the target
FIRST_LOOKUP_WAIT: Final = 10.0


class _RelayEndpoint:
    """This node forwards what its socket reads, and sends what it is given once that is due."""

    def __init__(self, sock: TrioUdpSocket, forward: Callable[[bytes, Path, float], None]) -> None:
        self.driver = TrioDriver(self, sock)
        self.scope = trio.CancelScope()
        self._forward = forward
        self._held: list[tuple[float, int, Transmit]] = []
        self._order = count()
        self._send_errors = SendErrors()

    def carry(self, link: FaultyLink, datagram: bytes, path: Path, now: float) -> None:
        for arrival in link.arrivals(len(datagram), now, has_room=len(self._held) < MAX_HELD):
            heapq.heappush(self._held, (arrival, next(self._order), Transmit.single(datagram, path)))
            self.driver.wake()

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        for datagram in segments(data, segment_size):
            self._forward(datagram, path, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        """Ignore the error, since a bad link does not pass ICMP on."""

    def send_failed(self, error: SendError, now: float) -> None:
        """Log the reason, since the client sees only silence."""
        self._send_errors.expire(now)
        if self._send_errors.note(error, now):
            log.warning("cannot send to %s (%s); %s", format_address(error.remote), *error.problem)

    def poll(self, now: float) -> list[Transmit]:
        due = []
        while self._held and self._held[0][0] <= now:
            due.append(heapq.heappop(self._held)[2])
        return due

    def deadline(self) -> float:
        return self._held[0][0] if self._held else NEVER


class Relay:
    """The relay gives each client its own socket towards the target, as a NAT does.

    All share one link each way.
    """

    def __init__(
        self, sock: TrioUdpSocket, target: Destination, source: Address, faults: Faults, seed: int | None
    ) -> None:
        """`source` is the address that the sockets towards the target are bound to."""
        random = Random(seed)
        self.address = format_address(sock.address)
        self.to_target = FaultyLink(faults, Random(random.getrandbits(64)))
        self.to_clients = FaultyLink(faults, Random(random.getrandbits(64)))
        self._recorder = sock.recorder
        self._source = source
        self._destination = target
        self._target = Path(target.addresses[0])
        self._heard_at = -NEVER
        self._front = _RelayEndpoint(sock, self._from_client)
        self._backs: dict[Path, _RelayEndpoint] = {}  # least recently used first
        self._nursery: trio.Nursery

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            await self._front.driver.run()

    def rebind(self) -> None:
        """Forget every client, so that each reaches the target from a new port."""
        while self._backs:
            self._backs.popitem()[1].scope.cancel()

    def _from_client(self, datagram: bytes, client: Path, now: float) -> None:
        if now - self._heard_at > LOOK_UP_AFTER:
            self._destination.refresh()
            if self._target.remote not in self._destination.addresses:
                self._target = Path(self._destination.addresses[0])
        try:
            back = self._backs.pop(client) if client in self._backs else self._open_back(client)
        except AddressUnavailable as error:
            log.warning("%s", error)
        else:
            self._backs[client] = back
            back.carry(self.to_target, datagram, self._target, now)

    def _open_back(self, client: Path) -> _RelayEndpoint:
        def from_target(datagram: bytes, source: Path, now: float) -> None:
            if same_address(source.remote, self._target.remote):
                self._heard_at = now
                self._front.carry(self.to_clients, datagram, client, now)

        async def serve() -> None:
            with closing(sock), back.scope:
                await back.driver.run()

        if len(self._backs) >= MAX_CLIENTS:
            self._backs.pop(next(iter(self._backs))).scope.cancel()
        sock = TrioUdpSocket(self._source)
        sock.recorder = self._recorder
        back = _RelayEndpoint(sock, from_target)
        self._nursery.start_soon(serve)
        return back


@asynccontextmanager
async def open_relay(
    listen: str,
    target: str,
    faults: Faults,
    seed: int | None = None,
    pcap: FilePath | None = None,
    rotation: Rotation | None = None,
) -> AsyncIterator[Relay]:
    loop = TrioLoop()
    local = (await resolve(loop, listen))[0]
    source = addresses.wildcard_for([target])
    async with background_tasks() as start_task:
        resolver = Resolver(loop, start_task)
        destination = resolver.destination([target], partial(_targets, local, source))
        await destination.wait_for_address(FIRST_LOOKUP_WAIT, log)
        with open_socket(TrioUdpSocket, local, pcap, rotation=rotation) as sock:
            relay = Relay(sock, destination, source, faults, seed)
            async with background_tasks() as start_with_socket:
                start_with_socket(relay.run)
                if rotation:
                    start_with_socket(partial(rotate_capture, loop, sock))
                yield relay


def _targets(listening: Address, source: Address, target: str, found: list[Address]) -> list[Address]:
    """Return the target's addresses as a socket that is bound to `source` spells them."""
    is_own_host = same_address(listening, found[0]) or (
        addresses.is_wildcard(listening) and addresses.is_loopback(found[0])
    )
    if is_own_host and listening[1] == found[0][1]:
        raise InvalidArgument(
            f"the relay would forward to itself at {target}; give it another port to listen on"
        )
    if reachable := addresses.reachable_from(source, found):
        return reachable
    raise InvalidArgument(f"cannot call {target}: it has only IPv6 addresses, and this machine has no IPv6")
