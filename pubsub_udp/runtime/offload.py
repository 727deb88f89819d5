"""Remember where the kernel has refused to segment a send (UDP_SEGMENT)."""

from typing import Final

from pubsub_udp.transport.node import Address

RETRY_AFTER: Final = 60.0
MAX_REFUSALS: Final = 1024


class OffloadRefusals:
    """The kernel refuses segments that exceed a path's MTU, and any on some devices and IPsec routes.

    So a refusal holds for one address and one segment size, and only for a while, since routes change.
    """

    def __init__(self) -> None:
        self._retry_at: dict[tuple[Address, int], float] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._retry_at)

    def add(self, remote: Address, segment_size: int, now: float) -> None:
        """Record a refusal. At the limit, forget the oldest, which costs its path one more refused send."""
        self._retry_at.pop((remote, segment_size), None)
        if len(self._retry_at) >= MAX_REFUSALS:
            del self._retry_at[next(iter(self._retry_at))]
        self._retry_at[remote, segment_size] = now + RETRY_AFTER

    def holds(self, remote: Address, segment_size: int, now: float) -> bool:
        return now < self._retry_at.get((remote, segment_size), now)
