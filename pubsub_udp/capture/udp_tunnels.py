"""Tell the UDP datagrams that are tunnels from other traffic on the same ports."""

from typing import Final, NamedTuple

import numpy as np

from pubsub_udp.capture import protocols
from pubsub_udp.capture.columns import Column, gather
from pubsub_udp.capture.encapsulation import decapsulate
from pubsub_udp.capture.ip import packet_sizes


class _Tunnel(NamedTuple):
    protocol: int
    zero_bits: int  # A sender without extensions leaves these bits of the first eight bytes clear.


_VXLAN: Final = _Tunnel(protocols.VXLAN, 0xF7FF_FFFF_0000_00FF)
TUNNEL_PORTS: Final = {
    2152: _Tunnel(protocols.GTP_U, 0),
    4789: _VXLAN,
    6081: _Tunnel(protocols.GENEVE, 0x003F_0000_0000_00FF),
    8472: _VXLAN,  # Linux's default, which Flannel and Cilium use
}
_IS_TUNNEL_PORT: Final = np.zeros(1 << 16, bool)
_IS_TUNNEL_PORT[list(TUNNEL_PORTS)] = True
_FAULTS: Final = (protocols.MALFORMED, protocols.TRUNCATED, protocols.TOO_DEEP)


def open_tunnels(
    data: Column, port: Column, start: Column, end: Column, captured_end: Column
) -> tuple[Column, Column, Column]:
    """Return the rows whose UDP payload is a tunnel, and the protocol and start of what each carries.

    A port proves nothing, and a pubsub-udp header can look like VXLAN's or Geneve's. So either an IP packet
    must fill the payload exactly, or the reserved bits must be clear and all inner headers sound.
    """
    rows = np.flatnonzero(_IS_TUNNEL_PORT[port])
    port, start, end = port[rows], start[rows], end[rows]
    protocol, zero_bits = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.uint64)
    for number, tunnel in TUNNEL_PORTS.items():
        protocol[port == number], zero_bits[port == number] = tunnel
    protocol, inner = decapsulate(data, protocol, start, captured_end[rows])
    size = packet_sizes(data, protocol, inner)
    is_ip = (protocol == protocols.IPV4) | (protocol == protocols.IPV6)
    is_sound = np.where(is_ip, size > 0, ~np.isin(protocol, _FAULTS))
    is_tunnel = is_sound & ((gather(data, start, ">u8") & zero_bits == 0) | is_ip & (inner + size == end))
    return rows[is_tunnel], protocol[is_tunnel], inner[is_tunnel]
