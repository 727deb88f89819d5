"""Keeps the latest reason why datagrams cannot be sent to each address, for telling the user."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from pubsub_udp.transport.node import Address, SendError, same_address

LIFETIME: Final = 5.0  # a fault that lasts is reported again sooner: a failing ARP query takes 3 s
LASTING_AFTER: Final = 2.0
MAX_ADDRESSES: Final = 2048


class _Entry(NamedTuple):
    error: SendError
    first_at: float
    last_at: float

    @property
    def is_lasting(self) -> bool:
        return self.last_at - self.first_at >= LASTING_AFTER


class SendErrors:
    """Anyone on the path can forge an ICMP error, so these only explain a failure and never cause one."""

    def __init__(self) -> None:
        self.by_address: dict[Address, _Entry] = {}

    def note(self, error: SendError, now: float) -> bool:
        """Return True once for each fault, when it has lasted long enough to be worth a warning."""
        before = self.by_address.pop(error.remote, None)
        if before is None or before.error.problem != error.problem:
            before = _Entry(error, now, now)
        if len(self.by_address) >= MAX_ADDRESSES:
            del self.by_address[next(iter(self.by_address))]
        entry = self.by_address[error.remote] = _Entry(error, before.first_at, now)
        return entry.is_lasting and not before.is_lasting

    def on_heard(self, remote: Address) -> None:
        """Clear the error, since the path works. An answer does not show that large datagrams fit, though."""
        if (entry := self.by_address.get(remote)) and not entry.error.is_too_large:
            del self.by_address[remote]

    def on_connected(self, remote: Address) -> None:
        """Clear any error. A handshake is padded, so it also shows that large datagrams fit."""
        self.by_address.pop(remote, None)

    def expire(self, now: float) -> None:
        for remote in [each for each, entry in self.by_address.items() if now - entry.last_at > LIFETIME]:
            del self.by_address[remote]

    def of(self, addresses: Iterable[Address], only_lasting: bool = False) -> list[SendError]:
        """Return the errors of those addresses that have one, in their order."""
        return [
            entry.error
            for address in addresses
            for remote, entry in self.by_address.items()
            if same_address(address, remote) and (entry.is_lasting or not only_lasting)
        ]
