"""Holds the addresses that a node dials, which change when a host name is given another address."""

from collections.abc import Sequence

from pubsub_udp.transport.node import Address, Problem, format_address


class Destination:
    """Holds a fixed list of addresses. For host names, the runtime has a subclass that looks them up.

    A node calls `refresh` whenever it dials, and reads `addresses` again when `lookups` has risen.
    """

    has_names = False

    def __init__(self, addresses: Sequence[Address], text: str = "") -> None:
        self.addresses = addresses  # empty until a name has been found; a failed lookup leaves them
        self.lookups = 0  # how many have ended, with or without success
        self.lookup_problems: list[Problem] = []
        self.bound_to: Address | None = None  # the local address, if the user has chosen one
        self._text = text

    @staticmethod
    def of(addresses: "Destination | Sequence[Address]") -> "Destination":
        return addresses if isinstance(addresses, Destination) else Destination(addresses)

    def __str__(self) -> str:
        return format_address(self.addresses[0]) if self.addresses else self._text

    def refresh(self) -> bool:
        """Ask for the names to be looked up again, without waiting. Return whether a lookup has begun."""
        return False
