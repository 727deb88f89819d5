"""The datagram size in use: falls back when larger datagrams vanish, and tries them again later."""

from typing import Final

from pubsub_udp.wire.header import SAFE_DATAGRAM

ROUNDS_BEFORE_FALLBACK: Final = 4
FIRST_PROBE_WAIT: Final = 1.0
LONGEST_PROBE_WAIT: Final = 600.0


class PathSize:
    def __init__(self, size: int, ceiling: int, now: float) -> None:
        self.size = size
        self.ceiling = ceiling
        self._failed_rounds = 0
        self._round_ends_at = 0
        self._probe_wait = FIRST_PROBE_WAIT
        self._probe_at = now + FIRST_PROBE_WAIT

    def on_acked(self, datagram_size: int) -> None:
        if datagram_size > SAFE_DATAGRAM and datagram_size >= self.size:
            self.size = self.ceiling
            self._failed_rounds = 0

    def on_lost(self, datagram_size: int, number: int, next_number: int, now: float) -> None:
        if min(datagram_size, self.size) <= SAFE_DATAGRAM or number < self._round_ends_at:
            return
        self._round_ends_at = next_number
        self._failed_rounds += 1
        if self._failed_rounds >= ROUNDS_BEFORE_FALLBACK:
            self.size = SAFE_DATAGRAM
            self._probe_wait = FIRST_PROBE_WAIT
            self._probe_at = now + FIRST_PROBE_WAIT

    def take_probe(self, now: float) -> bool:
        """Whether to send a padded datagram of the full size now."""
        if self.size == self.ceiling or now < self._probe_at:
            return False
        self._probe_wait = min(2 * self._probe_wait, LONGEST_PROBE_WAIT)
        self._probe_at = now + self._probe_wait
        return True
