"""Turn the error of a send, or an ICMP error, into the reason and the cure that a user is told."""

import errno
import os
from typing import Final

from pubsub_udp.runtime.addresses import is_loopback, is_wildcard
from pubsub_udp.runtime.linux import QueuedError
from pubsub_udp.transport.node import Address, Problem, SendError, format_host, ip_overhead, plain_host
from pubsub_udp.wire.header import MIN_DATAGRAM_LIMIT

_CHECK_ROUTE: Final = "check the address, and the route to it with `ip route get`"
_LOCAL_CURES: Final = {
    errno.ENETUNREACH: "this machine has no route to it; add one, or bring the network interface up",
    errno.EHOSTUNREACH: f"this machine's route to it is marked unreachable; {_CHECK_ROUTE}",
    errno.EACCES: f"this machine's route to it is prohibited, or it is a broadcast address; {_CHECK_ROUTE}",
    errno.EPERM: "this machine's firewall blocks it; allow outgoing UDP to that address and port",
    errno.EINVAL: f"this machine's route to it may be a blackhole; {_CHECK_ROUTE}",
    errno.ENETDOWN: "bring the network interface up",
    errno.ENODEV: "the network interface is gone; bring it back, or name another",
    errno.EADDRNOTAVAIL: "the network interface has no address to send from; give it one",
}
# They say that a queue on this machine was full, which is an ordinary loss.
_CONGESTION: Final = (errno.ENOBUFS, errno.ENOMEM)


def explain_send_error(number: int, remote: Address, bound: Address, size: int, mtu: int) -> SendError | None:
    """Explain why this machine refused to send a datagram of `size` bytes. `mtu` is 0 if it is not known.

    Return None for a failure that the transport copes with by itself.
    """
    if number in _CONGESTION:
        return None
    if number == errno.EMSGSIZE:
        return _too_large(remote, mtu) if mtu or size <= MIN_DATAGRAM_LIMIT else None
    cure = _LOCAL_CURES.get(number, _CHECK_ROUTE)
    is_dual_stack = bound[0] == "::"
    if not is_dual_stack and (":" in plain_host(bound[0])) != (":" in plain_host(remote[0])):
        cure = "use addresses of one family, also for --bind, --listen and --announce"
        return SendError(remote, Problem("one end is IPv4 and the other IPv6", cure))
    if number == errno.EINVAL and is_loopback(bound):
        cure = f"nothing can leave this machine from {bound[0]}; --bind an address that reaches it, or none"
    elif number in (errno.EINVAL, errno.ENETUNREACH) and not is_wildcard(bound):
        cure += f", and check that {format_host(bound)} is still an address of this machine"
    return SendError(remote, Problem(f"the system says: {os.strerror(number)}", cure))


def explain_icmp_error(error: QueuedError) -> SendError | None:
    """Explain an ICMP error, or return None if the transport copes with it by itself."""
    if error.number == errno.EMSGSIZE:
        return _too_large(error.remote, error.mtu)
    if error.is_prohibited:
        cure = "a firewall or a route there prohibits it; allow UDP to that address and port"
    elif error.is_hop_limit:
        cure = "the datagrams run out of hops; look for a routing loop"
    else:
        cure = "check the address, that its host is up, and the routes to it"
    reason = f"{plain_host(error.reporter)} reports: {os.strerror(error.number)}"
    return SendError(error.remote, Problem(reason, cure))


def _too_large(remote: Address, mtu: int) -> SendError | None:
    """Explain a path that is below MIN_DATAGRAM_LIMIT. A connection finds any larger size by itself."""
    reason, needed = os.strerror(errno.EMSGSIZE), MIN_DATAGRAM_LIMIT + ip_overhead(remote)
    if mtu >= needed:
        return None
    reason = f"{reason}: the path's MTU is {mtu:,} bytes" if mtu else f"the system says: {reason}"
    return SendError(remote, Problem(reason, f"raise the path's MTU to {needed} or more"), is_too_large=True)
