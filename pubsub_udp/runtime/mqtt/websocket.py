"""`WebSocketLayer` is the server's side of RFC 6455, as section 6 of MQTT uses it.

MQTT packets need not line up with frames, so the frames' payloads are one stream of bytes. wsproto hands a
payload over as it arrives, so a frame of any size needs no buffer here.
"""

from http import HTTPStatus
from typing import Final, NoReturn

from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import AcceptConnection, BytesMessage, CloseConnection, Ping, Request, TextMessage
from wsproto.frame_protocol import CloseReason
from wsproto.handshake import H11Handshake
from wsproto.utilities import RemoteProtocolError

from pubsub_udp.runtime.mqtt.interfaces import LayerError
from pubsub_udp.runtime.mqtt.origins import OriginPolicy

SUBPROTOCOL: Final = "mqtt"
MAX_REQUEST: Final = 16 << 10
LONGEST_SHOWN_ORIGIN: Final = 100
_END_OF_REQUEST: Final = b"\r\n\r\n"


class WebSocketLayer:
    __slots__ = ("_close_code", "_frames", "_origins", "_ping", "_request", "_response", "has_ended")

    def __init__(self, origins: OriginPolicy) -> None:
        self.has_ended = False
        self._origins = origins
        self._request = self._response = b""
        self._frames: Connection | None = None
        self._ping: Ping | None = None  # Only the latest needs an answer, so pings cannot pile up.
        self._close_code = CloseReason.NORMAL_CLOSURE

    def decode(self, data: bytes) -> bytes:
        if self._frames is None:
            request, end, data = (self._request + data).partition(_END_OF_REQUEST)
            if len(request) > MAX_REQUEST:
                self._reject(
                    HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE,
                    f"the HTTP request is too long: the limit is {MAX_REQUEST:,} bytes",
                )
            if not end:
                self._request = request
                return b""
            self._request, self._response = b"", self._accept(request + end)
            self._frames = Connection(ConnectionType.SERVER)
        return b"" if self.has_ended else self._read_frames(self._frames, data)

    def encode(self, data: bytes, is_last: bool) -> bytes:
        parts, self._response, frames = [self._response], b"", self._frames
        if frames and frames.state is ConnectionState.OPEN:
            if self._ping:
                parts.append(frames.send(self._ping.response()))
                self._ping = None
            if data:
                parts.append(frames.send(BytesMessage(data)))
        if is_last and frames and frames.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            parts.append(frames.send(CloseConnection(self._close_code)))
        return b"".join(parts)

    def _read_frames(self, frames: Connection, data: bytes) -> bytes:
        frames.receive_data(data)
        parts = []
        for event in frames.events():
            if isinstance(event, BytesMessage):
                parts.append(event.data)
            elif isinstance(event, Ping):
                self._ping = event
            elif isinstance(event, TextMessage):
                self._close_code = CloseReason.UNSUPPORTED_DATA
                raise LayerError("a WebSocket frame holds text: MQTT needs binary frames")
            elif isinstance(event, CloseConnection):
                # wsproto reports a malformed frame as this event too, but leaves the connection open.
                if frames.state is ConnectionState.OPEN:
                    self._close_code = CloseReason.PROTOCOL_ERROR
                    raise LayerError(f"a WebSocket frame is malformed: {event.reason}")
                self.has_ended = True
                break
        return b"".join(parts)

    def _accept(self, head: bytes) -> bytes:
        """Return the response that opens the WebSocket."""
        handshake = H11Handshake(ConnectionType.SERVER)
        try:
            handshake.receive_data(head)
            request = next(handshake.events(), None)
        except (RemoteProtocolError, UnicodeError) as error:
            self._reject(HTTPStatus.BAD_REQUEST, f"the HTTP request opens no WebSocket: {error}")
        if not isinstance(request, Request):
            self._reject(HTTPStatus.BAD_REQUEST, "the HTTP request opens no WebSocket: it is incomplete")
        for origin in (value.decode("latin-1") for name, value in request.extra_headers if name == b"origin"):
            if not self._origins.allows(origin, request.host):
                self._reject(
                    HTTPStatus.FORBIDDEN,
                    f"the page's origin is not allowed: --mqtt-origin {origin[:LONGEST_SHOWN_ORIGIN]!a}"
                    " would let it connect",
                )
        if SUBPROTOCOL not in request.subprotocols:
            self._reject(
                HTTPStatus.BAD_REQUEST, f"the WebSocket request does not offer the subprotocol {SUBPROTOCOL}"
            )
        return handshake.send(AcceptConnection(SUBPROTOCOL))

    def _reject(self, status: HTTPStatus, reason: str) -> NoReturn:
        body = f"This port serves MQTT over WebSocket, and {reason}\n".encode()
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}",
            "Connection: close",
            f"Content-Length: {len(body)}",
            "Content-Type: text/plain; charset=utf-8",
            "Sec-WebSocket-Version: 13",
            "X-Content-Type-Options: nosniff",
        )
        self._request, self._response = b"", "\r\n".join(head).encode() + _END_OF_REQUEST + body
        raise LayerError(reason) from None
