"""These protocols describe what lies above a TCP socket: the layers, and the MQTT front end."""

from collections.abc import Iterable
from typing import Protocol


class Connection(Protocol):
    """This is the front end's side of one client's connection."""

    @property
    def output(self) -> bytearray: ...

    @property
    def wants_input(self) -> bool: ...

    @property
    def is_closed(self) -> bool: ...

    def receive(self, data: bytes, now: float) -> None: ...

    def on_sent(self, count: int, now: float, /) -> None:
        """Remove that many bytes from the start of `output`."""

    def on_lost(self, now: float) -> None: ...

    def refuse(self, reason: str, now: float) -> None: ...


class FrontEnd(Protocol):
    def accept(self, address: str, link: str, now: float) -> Connection: ...

    def take_changed(self) -> Iterable[Connection]:
        """Return the connections whose `output`, `wants_input` or `is_closed` may have changed."""


class LayerError(Exception):
    """A layer cannot go on. The text is the reason, and the layer's next `encode` tells the peer."""


class Layer(Protocol):
    """TLS and WebSocket are layers. A layer does no I/O."""

    @property
    def has_ended(self) -> bool:
        """Return whether the peer has said that it sends no more."""

    def decode(self, data: bytes) -> bytes:
        """Return what the peer's bytes carry, or raise `LayerError`."""

    def encode(self, data: bytes, is_last: bool) -> bytes:
        """Return the layer's own answers, then the wrapped data, and after the last data its goodbye."""
