"""`MqttOptions` holds a broker's flags for MQTT, and checks that they fit together."""

from collections.abc import Sequence
from typing import Final

from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime.addresses import is_loopback, parse_address
from pubsub_udp.runtime.mqtt.origins import parse_origin
from pubsub_udp.runtime.mqtt.tls import Certificate
from pubsub_udp.transport.node import Address, format_address

# The ports for WebSocket are not registered, and are those that other MQTT brokers use.
DEFAULT_PORTS: Final = {"mqtt": 1883, "mqtts": 8883, "ws": 8083, "wss": 8084}


class MqttOptions:
    def __init__(
        self,
        mqtt: str | None = None,
        mqtt_ws: str | None = None,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        mqtt_origins: str | Sequence[str] = (),
        mqtt_plain_passwords: bool = False,
    ) -> None:
        if (tls_cert is None) != (tls_key is None):
            raise InvalidArgument("TLS needs both --tls-cert FILE (tls_cert=) and --tls-key FILE (tls_key=)")
        if mqtt_origins and mqtt_ws is None:
            raise InvalidArgument(
                "--mqtt-origin (mqtt_origins=) needs a WebSocket listener: --mqtt-ws HOST:PORT"
            )
        if mqtt is None and mqtt_ws is None:
            flag = "--mqtt-plain-passwords" if tls_cert is None else "--tls-cert"
            raise InvalidArgument(
                f"{flag} is for MQTT clients, so it needs a listener: --mqtt HOST:PORT or --mqtt-ws HOST:PORT"
            )
        links = ("mqtt", "ws") if tls_cert is None else ("mqtts", "wss")
        self.addresses = {
            link: address for link, address in zip(links, (mqtt, mqtt_ws), strict=True) if address is not None
        }
        for address in self.addresses.values():
            if isinstance(address, str) and address.isdigit():  # The system would take it for an IP address.
                raise InvalidArgument(
                    f"{address!r} is only a port; write HOST:PORT, such as 127.0.0.1:{address}"
                )
            parse_address(address)
        origins = [mqtt_origins] if isinstance(mqtt_origins, str) else mqtt_origins
        self.origins = frozenset(map(parse_origin, origins))
        self.certificate = None if tls_cert is None or tls_key is None else Certificate(tls_cert, tls_key)
        self._allows_plain_passwords = mqtt_plain_passwords

    def check_passwords_are_hidden(self, address: Address) -> None:
        if not (self.certificate or self._allows_plain_passwords or is_loopback(address)):
            raise InvalidArgument(
                f"MQTT passwords would cross the network to {format_address(address)} in the clear;"
                " give it --tls-cert and --tls-key, listen on loopback,"
                " or allow that with --mqtt-plain-passwords (mqtt_plain_passwords=True)"
            )
