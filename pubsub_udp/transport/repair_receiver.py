"""Keeps the datagrams that a repair symbol may cover, and works out the lost ones."""

from contextlib import suppress

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.repair import LARGEST_COPIED
from pubsub_udp.wire.datagram import decode_datagram, is_compact
from pubsub_udp.wire.header import FRAGMENT, Kind
from pubsub_udp.wire.packet import Datagram
from pubsub_udp.wire.repair import WINDOW, SymbolDecoder, decode_repair


class RepairReceiver:
    __slots__ = ("_decoder", "_keeps_small", "_sources")

    def __init__(self, keeps_small: bool = False) -> None:
        """With `keeps_small`, the peer may also cover a small datagram that has several records."""
        self._keeps_small = keeps_small
        self._sources: dict[int, bytes] = {}
        self._decoder = SymbolDecoder()

    def receive(self, datagram: Datagram) -> list[Datagram]:
        """Take a compact datagram, and return the lost ones that it makes up for."""
        last = datagram.packets[-1]
        if last.kind != Kind.REPAIR:
            is_large = len(datagram.compact) > LARGEST_COPIED
            is_coalesced = self._keeps_small and len(datagram.packets) > 1
            if is_large or is_coalesced or any(each.flags & FRAGMENT for each in datagram.packets):
                self._keep(datagram.number, datagram.compact)
            return []
        found = []
        # A symbol is only a help, so one that makes no sense is passed over.
        with suppress(MalformedPacket):
            covered, symbol = decode_repair(datagram.number, last.body)
            for number, data in self._decoder.add(datagram.number, covered, symbol, self._sources).items():
                lost = decode_datagram(data) if is_compact(data) else None
                if lost and lost.connection == datagram.connection and lost.number == number:
                    self._keep(number, data)
                    found.append(lost)
        return found

    def _keep(self, number: int, data: bytes) -> None:
        self._sources[number] = data
        if len(self._sources) > WINDOW:
            del self._sources[min(self._sources)]
