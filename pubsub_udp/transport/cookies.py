"""Makes the cookies by which a client proves that it can receive at its address, like QUIC's Retry tokens.

A cookie is a time stamp, and an HMAC over that, the address and the connection id. So the listener keeps no
state for it.
"""

import hmac
from typing import Final

from pubsub_udp.transport.node import Address
from pubsub_udp.wire.handshake import COOKIE_SIZE

COOKIE_LIFETIME: Final = 10.0
_STAMP_SIZE: Final = 8


class Cookies:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def make(self, connection_id: int, address: Address, now: float) -> bytes:
        return self._sign(int(now * 1e6).to_bytes(_STAMP_SIZE, signed=True), connection_id, address)

    def issued_at(self, cookie: bytes, connection_id: int, address: Address, now: float) -> float | None:
        """Return when we made this cookie, or None if we did not or it has expired."""
        stamp = cookie[:_STAMP_SIZE]
        issued = int.from_bytes(stamp, signed=True) / 1e6
        genuine = hmac.compare_digest(cookie, self._sign(stamp, connection_id, address))
        return issued if genuine and now - issued < COOKIE_LIFETIME else None

    def _sign(self, stamp: bytes, connection_id: int, address: Address) -> bytes:
        subject = f"{connection_id} {address[0]} {address[1]}".encode()
        return (stamp + hmac.digest(self._secret, stamp + subject, "sha256"))[:COOKIE_SIZE]
