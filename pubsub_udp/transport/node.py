"""Defines what the socket runtime and the simulator need of a broker or a client, and handles addresses."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple, Protocol

NEVER: Final = math.inf
IN_PROCESS: Final = "in-process"  # the host of a client that has no socket
IPV4_MAPPED: Final = "::ffff:"

Address = tuple[Any, ...]  # host and port first, as the socket module gives it

# The runtime fills this with the machine's interfaces by index, which is a link-local address's scope.
INTERFACES: Final[dict[int, str]] = {}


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


class Problem(NamedTuple):
    reason: str
    cure: str

    def __str__(self) -> str:
        return f"{self.reason}; {self.cure}" if self.cure else self.reason


class SendError(NamedTuple):
    """Says why this machine or a router could not send a datagram on."""

    remote: Address
    problem: Problem
    is_too_large: bool = False  # for the path


class Node(Protocol):
    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        """Take one read from the socket. Never raise on bad input."""

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        """Take the network's report that nothing listens where this datagram went."""

    def send_failed(self, error: SendError, now: float) -> None:
        """Take any other reason why a datagram did not arrive. It only serves to tell the user."""

    def poll(self, now: float) -> Iterable[Transmit]:
        """Run the timers that are due, and give what may be sent. Consume it all before any other call."""

    def deadline(self) -> float:
        """Return when to poll again, if nothing arrives before."""


class Logger(Protocol):
    """A node uses this part of `logging.Logger`. A logger reads the clock, so it is handed in."""

    def info(self, text: str, /, *values: object) -> None: ...

    def warning(self, text: str, /, *values: object) -> None: ...

    def error(self, text: str, /, *values: object) -> None: ...


def plain_host(host: str) -> str:
    """Return the host without the ::ffff: that an IPv6 socket puts before an IPv4 address."""
    return host.removeprefix(IPV4_MAPPED) if "." in host else host


def ip_overhead(remote: Address) -> int:
    """Return the size of the IP and UDP headers of a datagram to this address."""
    return 48 if ":" in plain_host(remote[0]) else 28


def is_link_local(host: str) -> bool:
    """Return whether the host is in fe80::/10, where an address means nothing without its interface."""
    return host[4:5] == ":" and host[:3].lower() in ("fe8", "fe9", "fea", "feb")


def scope_of(address: Address) -> int:
    """Return the index of a link-local address's interface, or 0."""
    return address[3] if len(address) > 3 else 0


def same_address(one: Address, other: Address) -> bool:
    """Compare two addresses. Two links may each have an fe80::1, and one without a scope matches both."""
    return one == other or (one[:2] == other[:2] and not (scope_of(one) and scope_of(other)))


def addresses_like(other: Address, host: str, port: int, scopes: Sequence[int]) -> list[Address]:
    """Return an address from the wire in the form that the socket of the `other` address needs.

    The wire carries no scope, since each machine numbers and names its interfaces in its own way.
    So a link-local host is tried on each of `scopes`, or if none is known, on every interface.
    """
    if ":" not in other[0]:
        return [(host, port)]
    if is_link_local(host):
        return [(host, port, 0, scope) for scope in scopes or INTERFACES or [0]]
    return [(host if ":" in host else IPV4_MAPPED + host, port, 0, 0)]


def format_host(address: Address) -> str:
    host, scope = plain_host(address[0]), scope_of(address)
    return f"{host}%{INTERFACES.get(scope, scope)}" if scope else host


def format_address(address: Address) -> str:
    host, port = format_host(address), address[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
