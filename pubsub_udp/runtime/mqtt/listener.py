"""A `Listener` is a listening TCP socket, and knows the layers that its clients speak."""

from typing import Final

from pubsub_udp.runtime.addresses import is_loopback
from pubsub_udp.runtime.mqtt.interfaces import Layer, LayerError
from pubsub_udp.runtime.mqtt.options import MqttOptions
from pubsub_udp.runtime.mqtt.origins import OriginPolicy
from pubsub_udp.runtime.mqtt.tls import TlsLayer
from pubsub_udp.runtime.mqtt.websocket import WebSocketLayer
from pubsub_udp.runtime.udp import bind_socket
from pubsub_udp.transport.node import Address, format_address

BACKLOG: Final = 4096  # A whole fleet may reconnect at once.
_TLS_HANDSHAKE: Final = 0x16
_MQTT_CONNECT: Final = 0x10
_HTTP_GET: Final = ord("G")


class Listener:
    def __init__(self, address: Address, link: str, options: MqttOptions, has_keys: bool) -> None:
        self.link = link
        self.is_websocket = link in ("ws", "wss")
        self._certificate = options.certificate
        self._origins = OriginPolicy(options.origins, has_keys, is_loopback(address))
        self.socket = bind_socket(address, BACKLOG)
        self.address = format_address(self.socket.getsockname())

    def layers_for(self, first_byte: int) -> tuple[Layer, ...]:
        """Return a client's layers, from the socket upwards, or raise if it has mistaken the port."""
        if self._certificate and first_byte != _TLS_HANDSHAKE:
            raise LayerError(f"the client does not use TLS: this port needs {self.link}://")
        if not self._certificate and first_byte == _TLS_HANDSHAKE:
            raise LayerError("the client uses TLS: the broker has no --tls-cert")
        if self.is_websocket and first_byte == _MQTT_CONNECT:
            raise LayerError("the client does not use WebSocket: plain MQTT goes to the port of --mqtt")
        if not self.is_websocket and first_byte == _HTTP_GET:
            raise LayerError("the client uses HTTP: WebSocket goes to the port of --mqtt-ws")
        tls = (TlsLayer(self._certificate.context),) if self._certificate else ()
        return (*tls, WebSocketLayer(self._origins)) if self.is_websocket else tls

    def close(self) -> None:
        self.socket.close()
