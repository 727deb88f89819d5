"""These decide which web pages may open a WebSocket to the broker.

A browser lets any page connect to any address, even on loopback, and names the page's site in the `Origin`
header. So a broker without keys is only as closed as this check makes it.
"""

import re
from ipaddress import ip_address
from typing import Final, NamedTuple

from pubsub_udp.errors import InvalidArgument

ANY: Final = "*"
OPAQUE: Final = "null"  # A browser sends this for a local file, and for a sandboxed frame of any site.
_ORIGIN: Final = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS: Final = {"http": ":80", "https": ":443"}


class OriginPolicy(NamedTuple):
    allowed: frozenset[str]
    has_keys: bool
    is_on_loopback: bool

    def allows(self, origin: str, host: str) -> bool:
        """Return whether a request with these `Origin` and `Host` headers may connect."""
        if ANY in self.allowed or _normalized(origin) in self.allowed or (self.has_keys and not self.allowed):
            return True
        # Clients that are not browsers, such as paho, give the broker's own address as their origin.
        if origin.lower().partition("://")[2] != host.lower():
            return False
        # By DNS rebinding, a foreign site can point its own name at loopback.
        return self.has_keys or not self.is_on_loopback or _cannot_be_rebound(host.lower())


def parse_origin(text: str) -> str:
    """Return a value of `--mqtt-origin` as a browser would send it."""
    origin = _normalized(text)
    if origin not in (ANY, OPAQUE) and not _ORIGIN.fullmatch(origin):
        raise InvalidArgument(
            f"bad origin {text!r}: write SCHEME://HOST or SCHEME://HOST:PORT without a path,"
            " such as http://localhost:8000, or * for any"
        )
    return origin


def _normalized(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _cannot_be_rebound(host: str) -> bool:
    name = (host.rpartition(":")[0] if ":" in host and not host.endswith("]") else host).strip("[]")
    try:
        ip_address(name)
    except ValueError:
        return name == "localhost"
    return True
