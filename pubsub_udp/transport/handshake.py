"""Runs the dialer's side of the handshake, for one connection id.

The handshake takes two round trips. The first RTS has no cookie, and the listener answers it with a CTS that
brings one. The second RTS returns the cookie, which proves the dialer's address, and the listener accepts or
refuses. With a key, that second exchange also carries the Noise handshake.

An RTS with a cookie is padded, and retries use smaller sizes, so the attempt that is answered gives the first
datagram size. Each attempt has its own number, and a CTS counts only if it names an attempt and comes from
the address that this attempt went to.
"""

from collections.abc import Sequence
from random import Random
from typing import Final, NamedTuple

from pubsub_udp.transport.backoff import EAGER_WAIT, Backoff
from pubsub_udp.transport.link_options import REPAIR_MODES
from pubsub_udp.transport.node import Path, same_address
from pubsub_udp.transport.parameters import TransportParameters
from pubsub_udp.transport.sealed_handshake import SealedInitiator
from pubsub_udp.wire.handshake import NO_COOKIE, SHORTEST_RTS, Capability, Cts, Repair, Rts
from pubsub_udp.wire.header import MAX_DATAGRAM, MIN_DATAGRAM_LIMIT, SAFE_DATAGRAM

FIRST_WAIT: Final = 0.1
SHORTEST_WAIT: Final = 0.01
FIRST_METERED_WAIT: Final = 1.0
# An RTS with a cookie is padded to these sizes in turn, to test the path.
SIZES: Final = (
    MAX_DATAGRAM,
    MAX_DATAGRAM,
    SAFE_DATAGRAM,
    MIN_DATAGRAM_LIMIT,
    MAX_DATAGRAM,
    SAFE_DATAGRAM,
    MIN_DATAGRAM_LIMIT,
)
PADDED_EVERY: Final = 4  # rounds without a cookie, in case the broker has gone back to the first release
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
        backoff: Backoff,
        known_capabilities: int,
        now: float,
    ) -> None:
        """`known_capabilities` are those of the last connection to these addresses."""
        self._backoff = backoff
        self._needs_padding = not known_capabilities & Capability.COMPACT
        self._is_refused = False
        self.initiator: SealedInitiator | None = None
        self._secret = secret
        self._random = random
        self.connection_id = connection_id
        self.deadline = now
        self._rts = rts
        self._paths = paths  # tried in turn, until one answers
        self._attempts: dict[int, Attempt] = {}
        self._number = 0
        self._tries = 0  # with the present cookie, or none
        self._first_wait = FIRST_METERED_WAIT if backoff.is_metered else FIRST_WAIT

    @property
    def exhausted(self) -> bool:
        """Return whether the broker has refused, or has stopped answering since it gave the cookie."""
        return self._is_refused or (self._rts.cookie != NO_COOKIE and self._tries >= len(SIZES))

    def give_up(self, is_about_the_key: bool, now: float) -> None:
        """End this handshake after a temporary refusal, and set the time for the next one."""
        if not self._is_refused:
            self._is_refused, self.deadline = True, now + self._backoff.after_refusal(is_about_the_key, now)

    def on_lookup(self, paths: Sequence[Path], now: float) -> None:
        """Take the addresses that a lookup has found, unless a broker has answered already."""
        if self._rts.cookie == NO_COOKIE:
            if self._number == 0 or paths != self._paths:
                self.deadline = now
            self._paths = paths

    def next_attempt(self, now: float) -> Attempt:
        rounds, turn = divmod(self._tries, len(self._paths))
        size, wait = MIN_DATAGRAM_LIMIT, self._first_wait * (1 << min(rounds, 12))
        if self._rts.cookie != NO_COOKIE and self._backoff.is_metered:
            wait = self._first_wait  # the broker has just answered, and its cookie will not last
        elif self._rts.cookie != NO_COOKIE:
            size = min(SIZES[self._tries], self._rts.datagram_limit)
            wait = min(wait, EAGER_WAIT)  # every size must have its turn before the cookie expires
        elif not self._needs_padding and (rounds + 1) % PADDED_EVERY:
            size = SHORTEST_RTS
        self._number += 1
        self._tries += 1
        self.deadline = now + self._backoff.after_silence(wait, len(self._paths), now)
        self._attempts.pop(self._number - REMEMBERED_ATTEMPTS, None)
        attempt = self._attempts[self._number] = Attempt(
            self._number, self._visible_rts(), self._paths[turn], size, now
        )
        return attempt

    def _visible_rts(self) -> Rts:
        if self._secret is None:
            return self._rts
        return self.initiator.rts if self.initiator else self._rts._replace(name="")

    def attempt_answered(self, number: int, path: Path) -> Attempt | None:
        attempt = self._attempts.get(number)
        return attempt if attempt and same_address(attempt.path.remote, path.remote) else None

    def retry(self, attempt: Attempt, cts: Cts, now: float) -> None:
        if attempt.rts.cookie != self._rts.cookie or self._is_refused:
            return  # a late answer to the stage before
        rtt = max(0.0, now - attempt.sent_at)  # an arrival dated by the wall clock can seem earlier
        self._rts = self._rts._replace(cookie=cts.cookie, rtt_us=min(int(rtt * 1e6), 0xFFFF_FFFF))
        if self._secret is not None:
            self.initiator = SealedInitiator(self._rts, self._secret, self.connection_id, self._random)
        self._paths = [attempt.path]
        self._first_wait = max(FIRST_METERED_WAIT if self._backoff.is_metered else SHORTEST_WAIT, 3 * rtt)
        self._tries = 0
        self.deadline = now

    def parameters(self, attempt: Attempt, cts: Cts, now: float) -> TransportParameters:
        limit = min(self._rts.datagram_limit, max(cts.datagram_limit or MAX_DATAGRAM, MIN_DATAGRAM_LIMIT))
        return TransportParameters(
            connection_id=self.connection_id,
            is_listener=False,
            keepalive=(cts.keepalive_ms or self._rts.keepalive_ms) / 1000,
            rtt=min(now - attempt.sent_at, self._rts.rtt_us / 1e6),
            peer_credit=cts.credit,
            peer_window=cts.window,
            datagram_size=min(max(attempt.size, MIN_DATAGRAM_LIMIT), limit),
            datagram_limit=limit,
            nice=self._rts.nice,
            capabilities=cts.capabilities & self._rts.capabilities,
            repair=cts.repair if cts.repair in REPAIR_MODES.values() else Repair.OFF,
            is_metered=bool(self._rts.metered or cts.metered),
            is_between_brokers=bool(self._rts.routing),
        )
