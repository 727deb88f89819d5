"""What the socket runtime and the simulator need of a broker or a client."""

import math
from collections.abc import Iterable
from typing import Any, Final, NamedTuple, Protocol

NEVER: Final = math.inf
IN_PROCESS: Final = "in-process"  # the host of a client that has no socket
IPV4_MAPPED: Final = "::ffff:"

Address = tuple[Any, ...]  # host and port first, as the socket module gives it


class Path(NamedTuple):
    remote: Address
    local: str = ""  # the IP address that the peer called, where a socket has several


class Transmit(NamedTuple):
    data: bytes
    segment_size: int  # `data` is datagrams of this size, end to end; the last may be shorter
    path: Path

    @classmethod
    def single(cls, data: bytes, path: Path) -> "Transmit":
        return cls(data, len(data), path)


class Node(Protocol):
    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        """Takes one read from the socket. Never raises on bad input."""

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        """Takes the network's word that nothing listens where this datagram went."""

    def poll(self, now: float) -> Iterable[Transmit]:
        """Runs the timers that are due, and gives what may be sent now. Take all, before any other call."""

    def deadline(self) -> float:
        """When to poll again, if nothing arrives before."""


class Log(Protocol):
    """The part of `logging.Logger` that a node uses. A logger reads the clock, so it is handed in."""

    def info(self, text: str, /, *values: object) -> None: ...

    def warning(self, text: str, /, *values: object) -> None: ...


def plain_host(host: str) -> str:
    """An IPv6 socket shows an IPv4 peer as ::ffff:a.b.c.d."""
    return host.removeprefix(IPV4_MAPPED) if "." in host else host


def address_like(other: Address, host: str, port: int) -> Address:
    """As the socket that uses the `other` address has to spell it."""
    if ":" not in other[0]:
        return host, port
    return host if ":" in host else IPV4_MAPPED + host, port, 0, 0


def format_address(address: Address) -> str:
    host, port = plain_host(address[0]), address[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
