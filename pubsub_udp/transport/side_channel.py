"""Gives large records their own channel, so that they neither wait on the control channel nor hold it up."""

from pubsub_udp.transport.connection import Connection
from pubsub_udp.transport.records import Record, RecordQueue
from pubsub_udp.wire.control import CREATION, Creation


class SideChannel(RecordQueue):
    def __init__(self, connection: Connection, name: str, nice: int) -> None:
        super().__init__()
        self._outbound = connection.outbound
        self._channel = connection.outbound.open_channel(self, CREATION.encode(Creation(name)), nice)

    def put(self, record: Record) -> None:
        super().put(record)
        self._outbound.wake(self._channel)
