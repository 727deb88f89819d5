"""Wraps a broker's node and describes each packet, for `broker -v`. It changes nothing."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Final
from weakref import WeakKeyDictionary

from pubsub_udp.broker.frontends.native.connection import NativeConnection
from pubsub_udp.cluster.links.link import Link
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.transport.listener import Peer
from pubsub_udp.transport.node import Path, SendError, Transmit, format_address
from pubsub_udp.wire.classic import decode_classic
from pubsub_udp.wire.datagram import connection_of, decode_datagram, is_windowed, segments
from pubsub_udp.wire.describe import describe_classic, describe_packet
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.packet import Packet
from pubsub_udp.wire.sealing import is_sealed, unseal

_ACKS: Final = (Kind.ACK, Kind.NAK)


class PacketLogger:
    def __init__(self, broker: BrokerNode, say: Callable[[str], None]) -> None:
        self._broker = broker
        self._say = say
        # This is True for a peer whose last packet was a heartbeat.
        self._idle: WeakKeyDictionary[Peer | Link, bool] = WeakKeyDictionary()

    def receive(self, data: bytes, segment_size: int, path: Path, now: float) -> None:
        self._describe(Transmit(data, segment_size, path), "<-")
        self._broker.receive(data, segment_size, path, now)

    def unreachable(self, start_of_datagram: bytes, now: float) -> None:
        self._broker.unreachable(start_of_datagram, now)

    def send_failed(self, error: SendError, now: float) -> None:
        self._broker.send_failed(error, now)

    def poll(self, now: float) -> list[Transmit]:
        transmits = list(self._broker.poll(now))
        for transmit in transmits:
            self._describe(transmit, "->")
        return transmits

    def deadline(self) -> float:
        return self._broker.deadline()

    def _describe(self, transmit: Transmit, arrow: str) -> None:
        address = format_address(transmit.path.remote)
        for data in segments(transmit.data, transmit.segment_size):
            with suppress(MalformedPacket):  # The broker counts these.
                if is_windowed(data):
                    self._describe_windowed(data, arrow, address)
                else:
                    self._say(f"{arrow} {address} classic {describe_classic(decode_classic(data))}")

    def _describe_windowed(self, data: bytes, arrow: str, address: str) -> None:
        if is_sealed(data):
            data = self._unsealed(data, arrow == "<-")
        datagram = decode_datagram(data)
        peer = self._broker.listener.peers.get(datagram.connection)
        link = next(
            (each for each in self._broker.links.up if each.connection.id == datagram.connection), None
        )
        if (other := link or peer) and self._is_keepalive(other, datagram.packets):
            return
        who = link.name if link else address
        if peer and isinstance(peer.handler, NativeConnection):
            who = peer.handler.session.name
        for packet in datagram.packets:
            self._say(f"{arrow} {who} #{datagram.number} {describe_packet(packet)}")

    def _unsealed(self, data: bytes, is_incoming: bool) -> bytes:
        peers = (peer.connection for peer in [self._broker.listener.peers.get(connection_of(data))] if peer)
        for connection in chain(peers, (link.connection for link in self._broker.links.up)):
            if connection.id == connection_of(data) and connection.ciphers:
                return unseal(
                    data, connection.ciphers.receiving if is_incoming else connection.ciphers.sending
                )
        return data

    def _is_keepalive(self, peer: Peer | Link, packets: list[Packet]) -> bool:
        """Return whether these are heartbeats or their ACKs, which would drown the rest."""
        if kinds := {packet.kind for packet in packets if packet.kind not in _ACKS}:
            self._idle[peer] = kinds == {Kind.HEARTBEAT}
        return self._idle.get(peer, False)
