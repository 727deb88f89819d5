"""The network is a discrete-event simulation of hosts and links.

It polls every host that has been woken, and then jumps its clock to the next event, such as an arrival or a
node's deadline. All randomness comes from the seed and ties keep their order, so a run repeats exactly.
"""

import heapq
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count
from random import Random
from typing import Any, Final, NamedTuple

from pubsub_udp.sim.faults import Faults, FaultyLink
from pubsub_udp.transport.node import NEVER, Address, Node, Path, Transmit
from pubsub_udp.wire.datagram import segments

DEFAULT_FAULTS: Final = Faults(delay=0.0005)
SOCKET_WINDOW: Final = 2048
ICMP_SIZE: Final = 548
MAX_STEPS_AT_ONE_TIME: Final = 100_000

_path_to: Final = lru_cache(maxsize=1024)(Path)  # Looking a path up is faster than making it.


class Sent(NamedTuple):
    time: float
    source: Address
    destination: Address
    data: bytes


class RecordedLog:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def info(self, text: str, /, *values: object) -> None:
        self.lines.append(text % values)

    warning = error = info


class Intercepted:
    """Stands for a node, with some of its methods replaced, since a compiled node's own cannot be."""

    def __init__(self, node: Node, **methods: Callable[..., object]) -> None:
        self._node = node
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)


class Host:
    def __init__(self, node: Node, address: Address) -> None:
        self.node = node
        self.address = address
        self.suspended = False
        self.before_poll: Callable[[], None] = lambda: None  # The application runs here.
        self.after_poll: Callable[[], None] = lambda: None  # The disk runs here.
        self.unread: list[tuple[bytes, int, Path]] = []
        self.timer_at = NEVER


class Network:
    def __init__(self, seed: int, faults: Faults = DEFAULT_FAULTS, socket_buffer: int = 4096) -> None:
        self.now = 0.0
        self.random = Random(seed)
        self.log = RecordedLog()
        self.faults = faults  # of links that have not been used yet
        self.socket_buffer = socket_buffer  # reads that a suspended host keeps
        # It sees each datagram, and returns True to drop it.
        self.intercept: Callable[[Sent], bool] | None = None
        self.on_send: Callable[[Sent], None] | None = None
        self.on_arrival: Callable[[bytes], None] | None = None
        self._hosts: dict[Address, Host] = {}
        self._closed_ports: set[Address] = set()
        self._links: dict[tuple[str, str], FaultyLink] = {}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._to_poll: dict[Host, None] = {}

    def new_random(self) -> Random:
        """Return a generator for one part alone, so that its draws do not shift those of the others."""
        return Random(self.random.getrandbits(64))

    def add(self, node: Node, address: Address) -> Host:
        host = self._hosts[address] = Host(node, address)
        self._closed_ports.discard(address)
        self.wake(host)
        return host

    def kill(self, host: Host, closes_port: bool = False) -> None:
        """Remove the host.

        With `closes_port`, its machine stays up and answers with ICMP; otherwise it is silent.
        """
        if closes_port:
            self._closed_ports.add(host.address)
        del self._hosts[host.address]

    def is_alive(self, host: Host) -> bool:
        return self._hosts.get(host.address) is host

    def move(self, host: Host, address: Address) -> None:
        """Change the host's address as a NAT does: the host is not told, and its old address goes dead."""
        del self._hosts[host.address]
        host.address = address
        self._hosts[address] = host

    def wake(self, host: Host) -> None:
        self._to_poll[host] = None

    def wake_all(self) -> None:
        self._to_poll.update(dict.fromkeys(self._hosts.values()))

    def link(self, source: str, destination: str) -> FaultyLink:
        """Return the one-way link between two IP addresses. All their ports share it."""
        link = self._links.get((source, destination))
        if link is None:
            link = self._links[source, destination] = FaultyLink(self.faults, self.new_random())
        return link

    def partition(self, one: str, other: str, cut: bool = True) -> None:
        self.link(one, other).cut = self.link(other, one).cut = cut

    def set_faults(self, faults: Faults) -> None:
        self.faults = faults
        for link in self._links.values():
            link.faults = faults

    def at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def inject(self, data: bytes, source: Address, destination: Address, delay: float = 0.0) -> None:
        self.at(self.now + delay, partial(self._arrive, data, len(data), source, destination))

    def run_for(self, duration: float) -> None:
        self._run(lambda: False, self.now + duration)

    def run_until(self, condition: Callable[[], object], within: float = 60.0) -> None:
        if not self._run(condition, self.now + within):
            raise TimeoutError(f"the condition did not come true within {within:g} virtual seconds")

    def _run(self, condition: Callable[[], object], end: float) -> bool:
        self.wake_all()  # The caller may have touched any node.
        events, steps_at_this_time = self._events, 0
        while True:
            while self._to_poll:
                hosts, self._to_poll = self._to_poll, {}
                for host in hosts:
                    self._poll(host)
            if condition():
                return True
            if not events or events[0][0] > end:
                self.now = end
                return False
            if events[0][0] > self.now:
                self.now, steps_at_this_time = events[0][0], 0
            elif (steps_at_this_time := steps_at_this_time + 1) > MAX_STEPS_AT_ONE_TIME:
                raise RuntimeError(f"a node's deadline is stuck at {self.now}")
            while events and events[0][0] <= self.now:
                heapq.heappop(events)[2]()

    def _poll(self, host: Host) -> None:
        if host.suspended or self._hosts.get(host.address) is not host:
            return
        if host.unread:
            unread, host.unread = host.unread, []
            for data, segment_size, path in unread:
                host.node.receive(data, segment_size, path, self.now)
        host.before_poll()
        for transmit in host.node.poll(self.now):
            self._send(host.address, transmit)
        host.after_poll()
        deadline = host.node.deadline()
        if deadline < host.timer_at or host.timer_at <= self.now:
            host.timer_at = deadline
            if deadline < NEVER:
                self.at(deadline, partial(self._ring_timer, host, deadline))

    def _ring_timer(self, host: Host, deadline: float) -> None:
        if host.timer_at == deadline:
            self._to_poll[host] = None

    def _send(self, source: Address, transmit: Transmit) -> None:
        whole, segment_size, (destination, _) = transmit
        link = self.link(source[0], destination[0])
        # Datagrams of one send that arrive together are read together, as with UDP_GRO.
        groups: list[tuple[float, list[bytes]]] = []
        for data in (whole,) if len(whole) <= segment_size else segments(whole, segment_size):
            if self.on_send or self.intercept:
                sent = Sent(self.now, source, destination, data)
                if self.on_send:
                    self.on_send(sent)
                if self.intercept and self.intercept(sent):
                    continue
            for arrival in link.arrivals(len(data), self.now):
                if groups and groups[-1][0] == arrival and len(groups[-1][1][-1]) == segment_size:
                    groups[-1][1].append(data)
                else:
                    groups.append((arrival, [data]))
        for arrival, group in groups:
            self.at(arrival, partial(self._arrive, b"".join(group), len(group[0]), source, destination))

    def _arrive(self, data: bytes, segment_size: int, source: Address, destination: Address) -> None:
        if destination in self._closed_ports:
            for arrival in self.link(destination[0], source[0]).arrivals(ICMP_SIZE, self.now):
                self.at(arrival, partial(self._bounce, data[:segment_size], source))
        host = self._hosts.get(destination)
        if host and len(host.unread) < self.socket_buffer:
            host.unread.append((data, segment_size, _path_to(source)))
            self._to_poll[host] = None
            if self.on_arrival:
                for datagram in segments(data, segment_size):
                    self.on_arrival(datagram)

    def _bounce(self, datagram: bytes, source: Address) -> None:
        if (sender := self._hosts.get(source)) and not sender.suspended:
            sender.node.unreachable(datagram, self.now)
            self.wake(sender)
