"""The client's side of RTS and CTS, for one connection id."""

from collections.abc import Sequence
from random import Random
from typing import Final, NamedTuple

from pubsub_udp.transport.connection import Terms
from pubsub_udp.transport.node import Path, same_address
from pubsub_udp.transport.sealed_handshake import SealedCall
from pubsub_udp.wire.handshake import NO_COOKIE, Cts, Rts
from pubsub_udp.wire.header import SAFE_DATAGRAM

FIRST_WAIT: Final = 0.1
SHORTEST_WAIT: Final = 0.01
LONGEST_WAIT: Final = 1.0
WAIT_AFTER_REFUSAL: Final = 0.5
FULL_SIZE_TRIES: Final = 2
TRIES_WITH_A_COOKIE: Final = 7
REMEMBERED_ATTEMPTS: Final = 32


class Attempt(NamedTuple):
    number: int
    rts: Rts
    path: Path
    size: int
    sent_at: float


class Handshake:
    def __init__(
        self,
        connection_id: int,
        rts: Rts,
        paths: Sequence[Path],
        secret: bytes | None,
        random: Random,
        now: float,
    ) -> None:
        self.call: SealedCall | None = None
        self._secret = secret
        self._random = random
        self.connection_id = connection_id
        self.deadline = now
        self._rts = rts
        self._paths = paths  # tried in turn, until one answers
        self._attempts: dict[int, Attempt] = {}
        self._number = 0
        self._tries = 0  # with the present cookie, or none
        self._first_wait = FIRST_WAIT

    @property
    def exhausted(self) -> bool:
        """The broker that gave the cookie has stopped answering."""
        return self._rts.cookie != NO_COOKIE and self._tries >= TRIES_WITH_A_COOKIE

    def give_up(self, now: float) -> None:
        """The broker has refused for the time being."""
        self._tries = TRIES_WITH_A_COOKIE
        self.deadline = now + WAIT_AFTER_REFUSAL

    def on_lookup(self, paths: Sequence[Path], now: float) -> None:
        """Takes the addresses that a lookup has found, unless a broker has answered already."""
        if self._rts.cookie == NO_COOKIE:
            if self._number == 0 or paths != self._paths:
                self.deadline = now
            self._paths = paths

    def next_attempt(self, now: float) -> Attempt:
        rounds, turn = divmod(self._tries, len(self._paths))
        probing = self._rts.cookie != NO_COOKIE and (self._tries < FULL_SIZE_TRIES or self._tries % 2 == 1)
        size = self._rts.datagram_limit if probing else min(self._rts.datagram_limit, SAFE_DATAGRAM)
        self._number += 1
        self._tries += 1
        self.deadline = now + min(self._first_wait * (1 << min(rounds, 10)), LONGEST_WAIT)
        self._attempts.pop(self._number - REMEMBERED_ATTEMPTS, None)
        attempt = self._attempts[self._number] = Attempt(
            self._number, self._visible_rts(), self._paths[turn], size, now
        )
        return attempt

    def _visible_rts(self) -> Rts:
        if self._secret is None:
            return self._rts
        return self.call.rts if self.call else self._rts._replace(name="")

    def attempt_answered(self, number: int, path: Path) -> Attempt | None:
        attempt = self._attempts.get(number)
        return attempt if attempt and same_address(attempt.path.remote, path.remote) else None

    def retry(self, attempt: Attempt, cts: Cts, now: float) -> None:
        if attempt.rts.cookie != self._rts.cookie:
            return  # a late answer to the stage before
        rtt = max(0.0, now - attempt.sent_at)  # an arrival dated by the wall clock can seem earlier
        self._rts = self._rts._replace(cookie=cts.cookie, rtt_us=min(int(rtt * 1e6), 0xFFFF_FFFF))
        if self._secret is not None:
            self.call = SealedCall(self._rts, self._secret, self.connection_id, self._random)
        self._paths = [attempt.path]
        self._first_wait = min(max(SHORTEST_WAIT, 3 * rtt), LONGEST_WAIT)
        self._tries = 0
        self.deadline = now

    def terms(self, attempt: Attempt, cts: Cts, now: float) -> Terms:
        return Terms(
            connection_id=self.connection_id,
            is_listener=False,
            keepalive=(cts.keepalive_ms or self._rts.keepalive_ms) / 1000,
            rtt=min(now - attempt.sent_at, self._rts.rtt_us / 1e6),
            peer_credit=cts.credit,
            peer_window=cts.window,
            datagram_size=attempt.size,
            datagram_limit=self._rts.datagram_limit,
            nice=self._rts.nice,
        )
