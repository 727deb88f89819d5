"""From the HOST:PORT that users type to the addresses that sockets take."""

import socket
from collections.abc import Sequence
from ipaddress import IPv6Address, ip_address
from typing import Final

import trio

from pubsub_udp.errors import AddressUnavailable, InvalidArgument
from pubsub_udp.transport.node import IPV4_MAPPED, Address, plain_host
from pubsub_udp.wire.header import DEFAULT_PORT

DEFAULT_ADDRESS: Final = f"127.0.0.1:{DEFAULT_PORT}"
BROKER_VARIABLE: Final = "PUBSUB_UDP_BROKER"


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


async def resolve(text: str, default_port: int = DEFAULT_PORT) -> list[Address]:
    """IPv4 first, so that a broker and its clients agree on what `localhost` is."""
    host, port = parse_address(text, default_port)
    try:
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise AddressUnavailable(f"cannot find the host {host!r} ({reason}); check its spelling") from None
    return sorted(dict.fromkeys(entry[4] for entry in found), key=is_ipv6)


async def resolve_destination(text: str) -> list[Address]:
    """As `resolve`, for an address to call. A wildcard address means this machine."""
    addresses = await resolve(text)
    if not addresses[0][1]:
        raise InvalidArgument(f"bad address {text!r}: nothing can listen on port 0")
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    return [(loopback.get(host, host), *rest) for host, *rest in addresses]


def is_ipv6(address: Address) -> bool:
    return ":" in address[0]


def is_wildcard(address: Address) -> bool:
    return ip_address(address[0]).is_unspecified


def is_loopback(address: Address) -> bool:
    return ip_address(plain_host(address[0])).is_loopback


def wildcard_for(destinations: Sequence[Address]) -> Address:
    return ("::", 0, 0, 0) if any(map(is_ipv6, destinations)) else ("0.0.0.0", 0)


def reachable_from(local: Address, destinations: Sequence[Address]) -> list[Address]:
    """The destinations as a socket bound to `local` must spell them, without those that it cannot call."""
    if is_ipv6(local) and is_wildcard(local):
        return [each if is_ipv6(each) else (IPV4_MAPPED + each[0], each[1], 0, 0) for each in destinations]
    return [each for each in destinations if is_ipv6(each) == is_ipv6(local)]
