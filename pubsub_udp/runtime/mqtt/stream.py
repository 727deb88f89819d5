"""A `Stream` moves one client's bytes between its TCP socket and its connection in the front end.

It never blocks, and takes from the connection only what the socket accepts, or one chunk for the layers. So
a client that does not read holds back the front end, which has the limits.

To close a socket with unread input would reset it, and the client could lose the packet that says why it is
closed. So a closing stream sends what is left, shuts down its own direction, and discards input until the
client closes too, or the server's patience ends.
"""

import socket
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from typing import Final

from pubsub_udp.runtime.mqtt.interfaces import Connection, Layer, LayerError
from pubsub_udp.runtime.mqtt.listener import Listener

READ_SIZE: Final = 32 << 10  # This is one client's turn.
CHUNK_SIZE: Final = 64 << 10


class Stream:
    __slots__ = (
        "_has_said_goodbye",
        "_is_at_eof",
        "_is_shut_down",
        "_layers",
        "_listener",
        "_unsent",
        "connection",
        "events",
        "is_closing",
        "socket",
    )

    def __init__(self, sock: socket.socket, listener: Listener, connection: Connection) -> None:
        self.socket = sock
        self.connection = connection
        self.events = 0  # The server's selector waits for these.
        self.is_closing = False
        self._listener = listener
        self._layers: tuple[Layer, ...] | None = None  # They are made for the first byte.
        self._unsent = b""
        self._is_at_eof = self._has_said_goodbye = self._is_shut_down = False

    @property
    def is_finished(self) -> bool:
        return self._is_shut_down and self._is_at_eof

    def read(self, now: float) -> None:
        connection = self.connection
        is_discarding = self.is_closing or connection.is_closed
        if not (is_discarding or connection.wants_input):
            return
        try:
            data = self.socket.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._is_at_eof = True
        elif not is_discarding:
            try:
                if self._layers is None:
                    self._layers = self._listener.layers_for(data[0])
                for layer in self._layers:
                    data = layer.decode(data)
            except LayerError as error:
                connection.refuse(str(error), now)
                return
            if data:
                connection.receive(data, now)

    def write(self, now: float) -> int:
        """Send what the socket accepts, and return the events to wait for."""
        connection, layers = self.connection, self._layers
        has_ended = self._is_at_eof or (layers and any(layer.has_ended for layer in layers))
        # The front end first works through the packets that came before the end.
        if connection.is_closed or (has_ended and connection.wants_input):
            self.is_closing = True
        if layers:
            self._write_through(layers, now)
        elif connection.output and (count := self._send(connection.output)):
            connection.on_sent(count, now)
        if layers and self.is_closing:
            has_more = bool(self._unsent) or not self._has_said_goodbye
        else:
            has_more = bool(self._unsent or connection.output)
        if self.is_closing and not has_more:
            self._shut_down()
        may_read = not self._is_at_eof and (self.is_closing or connection.wants_input)
        return (EVENT_READ if may_read else 0) | (EVENT_WRITE if has_more else 0)

    def _write_through(self, layers: tuple[Layer, ...], now: float) -> None:
        if not self._unsent and not self._has_said_goodbye:
            output = self.connection.output
            data = bytes(output[:CHUNK_SIZE])
            self._has_said_goodbye = self.is_closing and len(data) == len(output)
            if data:
                self.connection.on_sent(len(data), now)
            for layer in reversed(layers):
                data = layer.encode(data, self._has_said_goodbye)
            self._unsent = data
        if self._unsent:
            self._unsent = self._unsent[self._send(self._unsent) :]

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            # What the client sent before it left may still be unread, so reading is left to find the end.
            return len(data)

    def _shut_down(self) -> None:
        if not self._is_shut_down:
            self._is_shut_down = True
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)
