"""Blocking MQTT clients: paho, and a bare socket."""

import socket
from contextlib import contextmanager
from queue import Queue

from paho.mqtt import client as paho

from pubsub_udp.runtime.addresses import parse_address
from tests.processes import PATIENCE

CONNECT = b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00"
CONNACK = b"\x20\x02\x00\x00"
PINGREQ, PINGRESP = b"\xc0\x00", b"\xd0\x00"


class Paho:
    def __init__(self, address, version=paho.MQTTv5, websocket=False, tls=None, login=None):
        transport = "websockets" if websocket else "tcp"
        self.client = client = paho.Client(
            paho.CallbackAPIVersion.VERSION2,
            protocol=version,
            transport=transport,
            reconnect_on_failure=False,
        )
        self._answers, self._messages, self._endings = Queue(), Queue(), Queue()
        client.on_connect = client.on_subscribe = lambda *arguments: self._answers.put(arguments[3])
        client.on_disconnect = lambda *arguments: self._endings.put(arguments[3])
        client.on_message = lambda client, data, message: self._messages.put(message)
        if tls:
            client.tls_set_context(tls.client_context())
        if login:
            client.username_pw_set(*login)
        client.connect(*parse_address(address))
        client.loop_start()
        self.connack = self._answers.get(timeout=PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.client.disconnect()
        self.client.loop_stop()

    def subscribe(self, topic, qos=1):
        self.client.subscribe(topic, qos)
        return self._answers.get(timeout=PATIENCE)[0]

    def publish(self, topic, payload, qos=1, **options):
        self.client.publish(topic, payload, qos, **options).wait_for_publish(PATIENCE)

    def receive(self):
        return self._messages.get(timeout=PATIENCE)

    def ending(self):
        return self._endings.get(timeout=PATIENCE)


def dial(address):
    return socket.create_connection(parse_address(address), PATIENCE)


@contextmanager
def connected(address):
    with dial(address) as sock:
        sock.sendall(CONNECT)
        assert sock.recv(4) == CONNACK
        yield sock


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def answer_to(address, data):
    """Return all that the broker sends before it closes the connection."""
    with dial(address) as sock:
        sock.sendall(data)
        return read_to_end(sock)


def upgrade_request(origin=None, host="127.0.0.1:8083", subprotocol="mqtt"):
    headers = {
        "Host": host,
        "Upgrade": "websocket",
        "Connection": "Upgrade",
        "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Protocol": subprotocol,
        "Origin": origin,
    }
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value)
    return f"GET /any/path HTTP/1.1\r\n{lines}\r\n".encode()
