"""Checks an RTS before it costs any state: its version, its cookie, the rate of handshakes, and its key.

The cheap checks come first. An address without a valid cookie costs only the HMACs of cookies, and the answer
is never larger than its RTS, so the listener cannot be used to amplify a flood.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from random import Random
from typing import NamedTuple

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.cookies import Cookies
from pubsub_udp.transport.node import Path, format_address
from pubsub_udp.transport.sealed_handshake import SealedResponder
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.handshake import CTS, RTS, Cts, Rts, Verdict, cookie_of, encode_retry, key_id_in
from pubsub_udp.wire.header import VERSION


class ValidatedRts(NamedTuple):
    """Holds an RTS whose sender has proved its address, and also its key if there are keys."""

    rts: Rts
    cookie_time: float
    secret: bytes | None = None
    responder: SealedResponder | None = None


# This callback gets the code, the caller's address, its key id, and its name if that is readable.
OnKeyRefused = Callable[[Code, str, int, str | None], None]


@cache
def _refusal(code: Code) -> bytes:
    return CTS.encode(Cts(Verdict.REFUSE, code))


class HandshakeValidator:
    def __init__(self, random: Random, rate: float) -> None:
        """`rate` is in handshakes a second; a second's worth may come at once."""
        self.secrets: Mapping[int, Sequence[bytes]] | None = None  # by key id; None if there are no keys
        self.over_rate = 0
        self.wrong_keys = 0
        self.on_key_refused: OnKeyRefused = lambda code, address, key_id, name: None
        self._random = random
        self._cookies = Cookies(random.randbytes(32))
        self._rate = rate
        self._tokens = max(rate, 1.0)
        self._counted_at = 0.0

    def check_address(self, body: bytes, connection: int, path: Path, now: float) -> float | bytes:
        """Return when the RTS's cookie was made, or else the CTS to answer with. A flood costs only this."""
        if body[0] != VERSION:
            return _refusal(Code.UNSUPPORTED)
        cookie_time = self._cookies.issued_at(cookie_of(body), connection, path.remote, now)
        return (
            encode_retry(self._cookies.make(connection, path.remote, now))
            if cookie_time is None
            else cookie_time
        )

    def validate(
        self, body: bytes, connection: int, cookie_time: float, path: Path, now: float
    ) -> ValidatedRts | bytes:
        """Check the key and the rate of handshakes. Return the validated RTS, or the CTS to refuse with."""
        # Check the key id first, or callers without a key could use up the rate.
        key_id = key_id_in(body)
        if self.secrets is None and key_id:
            self.on_key_refused(Code.KEY_UNEXPECTED, format_address(path.remote), key_id, None)
            return _refusal(Code.KEY_UNEXPECTED)
        if self.secrets is not None and key_id not in self.secrets:
            return self._wrong_key(key_id, body, path)
        self._tokens = min(max(self._rate, 1.0), self._tokens + max(0.0, now - self._counted_at) * self._rate)
        self._counted_at = max(now, self._counted_at)
        if self._tokens < 1:
            self.over_rate += 1
            return _refusal(Code.LIMIT)
        self._tokens -= 1
        rts = RTS.decode(body)
        if self.secrets is None:
            return ValidatedRts(rts, cookie_time)
        for secret in self.secrets[key_id]:
            with suppress(MalformedPacket):
                responder = SealedResponder(rts, secret, connection, self._random)
                return ValidatedRts(responder.rts, cookie_time, secret, responder)
        return self._wrong_key(key_id, body, path)

    def _wrong_key(self, key_id: int, body: bytes, path: Path) -> bytes:
        self.wrong_keys += 1
        code, name = Code.WRONG_KEY if key_id else Code.KEY_NEEDED, None
        if not key_id:
            with suppress(MalformedPacket):
                name = RTS.decode(body).name
        self.on_key_refused(code, format_address(path.remote), key_id, name)
        return _refusal(code)
