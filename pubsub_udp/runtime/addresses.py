"""These functions turn the HOST:PORT that users type into the addresses that sockets take."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import Final

from pubsub_udp.errors import AddressUnavailable, InvalidArgument
from pubsub_udp.transport.node import INTERFACES, IPV4_MAPPED, Address, Problem, is_link_local, plain_host
from pubsub_udp.wire.header import DEFAULT_PORT

DEFAULT_ADDRESS: Final = f"127.0.0.1:{DEFAULT_PORT}"
BROKER_VARIABLE: Final = "PUBSUB_UDP_BROKER"
_NO_SUCH_NAME: Final = (socket.EAI_NONAME, socket.EAI_NODATA)


class LookupFailed(AddressUnavailable):
    """A host name was not found. `may_pass` says that the name server gave no answer, rather than a no."""

    def __init__(self, host: str, reason: object, may_pass: bool) -> None:
        cure = "check its spelling, and this machine's name server" if may_pass else "check its spelling"
        if "%" in host:
            cure = "check that this machine has that network interface, and that the address is link-local"
        self.problem = Problem(f"cannot find the host {host!r} ({reason})", cure)
        self.may_pass = may_pass
        super().__init__(str(self.problem))

    @classmethod
    def from_error(cls, host: str, error: OSError | UnicodeError) -> "LookupFailed":
        may_pass = isinstance(error, OSError) and error.errno not in _NO_SUCH_NAME
        return cls(host, getattr(error, "strerror", None) or error, may_pass)

    @classmethod
    def unanswered(cls, text: str) -> "LookupFailed":
        return cls(parse_address(text)[0], "the lookup has had no answer", may_pass=True)


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> tuple[str, int]:
    def bad(problem: str) -> InvalidArgument:
        return InvalidArgument(f"bad address {text!r}: {problem}; write HOST:PORT or [IPV6]:PORT")

    if not isinstance(text, str):
        raise bad("it is not a str")
    host, colon, port = text.strip().partition(":")
    if host.startswith("["):
        host, bracket, rest = text.strip()[1:].partition("]")
        colon, port = rest[:1], rest[1:]
        if not bracket or colon not in ("", ":") or not _is_ipv6(host):
            raise bad("the brackets do not hold an IPv6 address")
    elif port.startswith("//"):
        raise bad("it is a URL")
    elif ":" in port:
        raise bad("an IPv6 address needs brackets")
    if not host:
        raise bad("the host is missing")
    if not host.isprintable() or " " in host or "/" in host:
        raise bad("that is not a host name")
    if colon and not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 0xFFFF):
        raise bad("the port is not a number up to 65535")
    return host, int(port) if colon else default_port


def _is_ipv6(host: str) -> bool:
    try:
        IPv6Address(host)
    except ValueError:
        return False
    return True


def parse_destination(text: str) -> tuple[str, int]:
    """Parse an address to connect to, which cannot have port 0."""
    host, port = parse_address(text)
    if not port:
        raise InvalidArgument(f"bad address {text!r}: nothing can listen on port 0")
    return host, port


def is_name(host: str) -> bool:
    """Return whether the host's address can change.

    A scope counts, since a replugged interface has a new index.
    """
    try:
        ip_address(host)
    except ValueError:
        return True
    return "%" in host


def note_interfaces() -> None:
    """Give the names of the network interfaces to the protocol core, which makes no system call."""
    with suppress(OSError):  # A sandbox may forbid this. Scopes are then shown as numbers.
        INTERFACES.update(socket.if_nameindex())


def addresses_found(host: str, found: Sequence[Address]) -> list[Address]:
    """Return the distinct addresses from a lookup of `host`.

    IPv4 comes first, so that a broker and its clients agree on what `localhost` is.
    """
    if "%" in host:
        note_interfaces()
    return sorted(dict.fromkeys(map(_as_received, found)), key=is_ipv6)


def _as_received(address: Address) -> Address:
    """Drop a scope that means nothing, as the kernel does in the address of a datagram's sender."""
    return (*address[:2], 0, 0) if is_ipv6(address) and not is_link_local(address[0]) else address


def is_ipv6(address: Address) -> bool:
    return ":" in address[0]


def is_wildcard(address: Address) -> bool:
    return ip_address(address[0]).is_unspecified


def is_loopback(address: Address) -> bool:
    return ip_address(plain_host(address[0])).is_loopback


def wildcard_for(destinations: Sequence[str]) -> Address:
    """Return the address to bind for calling these. A name gets both IPv4 and IPv6, since it may move."""
    hosts = [parse_destination(text)[0] for text in destinations]
    needs_ipv6 = any(":" in host or (is_name(host) and socket.has_dualstack_ipv6()) for host in hosts)
    return ("::", 0, 0, 0) if needs_ipv6 else ("0.0.0.0", 0)


def reachable_from(local: Address, destinations: Sequence[Address]) -> list[Address]:
    """Return the destinations that a socket bound to `local` can reach, in the form that it needs."""
    if is_ipv6(local) and is_wildcard(local):
        return [each if is_ipv6(each) else (IPV4_MAPPED + each[0], each[1], 0, 0) for each in destinations]
    return [each for each in destinations if is_ipv6(each) == is_ipv6(local)]
