"""This runs Mosquitto with paho-mqtt, at QoS 1, and with TLS if it is given a certificate."""

import os
import queue
import selectors
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTMessage

from tools.bench.job import PATIENCE, Job, Tally, await_cue, mismatch, say, schedule
from tools.bench.processes import find_program

READY = " running"
WINDOW = 1000  # unacknowledged messages; paho's default is 20
IDLE_TURNS = 100  # a second, so that the idle clients' pings come evenly
CONFIG = """allow_anonymous true
set_tcp_nodelay true
max_inflight_messages 1000
max_queued_messages 0
connection_messages false
"""
# Started by root, it would become a user who cannot read the certificate.
TLS_CONFIG = "certfile {0}\nkeyfile {0}\nuser root\n"


def broker_command(host: str, port: int, folder: Path, environment: dict[str, str]) -> list[str]:
    certificate = environment.get("BENCH_CERTIFICATE")
    tls = TLS_CONFIG.format(certificate) if certificate else ""
    (folder / "mosquitto.conf").write_text(f"listener {port} {host}\n{tls}{CONFIG}")
    return [find_program("mosquitto"), "-c", str(folder / "mosquitto.conf")]


def connect(host: str, port: int) -> Client:
    name = f"bench-{os.getpid()}" if os.environ.get("BENCH_SESSIONS") == "persistent" else ""
    client = Client(CallbackAPIVersion.VERSION2, name, clean_session=not name)
    is_connected = threading.Event()
    client.reconnect_delay_set(1, 1)
    client.max_inflight_messages_set(WINDOW)
    client.connect_timeout = PATIENCE
    client.on_connect = lambda *_: is_connected.set()
    client.on_socket_open = lambda _, __, sock: sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if certificate := os.environ.get("BENCH_CERTIFICATE"):
        client.tls_set(certificate)
    client.connect(host, port)
    client.loop_start()
    is_connected.wait()
    return client


def publish(host: str, port: int, job: Job, tally: Tally) -> None:
    messages, times, client = job.messages(), tally.times, connect(host, port)
    room: queue.SimpleQueue[None] = queue.SimpleQueue()  # paho would queue until its 16-bit ids run out
    for _ in range(WINDOW):
        room.put(None)
    client.on_publish = lambda *_: room.put(None)
    say("started")
    waits = schedule(job, await_cue()) if job.rate else None
    for topic, payload in messages:
        if waits:
            time.sleep(next(waits))
            times.append(time.monotonic())
        room.get()
        client.publish(topic, payload, qos=1)
    for _ in range(WINDOW):
        room.get()
    tally.report("done")


def listen(host: str, port: int, on_message: Callable[[Client, object, MQTTMessage], None]) -> None:
    client, is_subscribed = connect(host, port), threading.Event()
    client.on_message, client.on_subscribe = on_message, lambda *_: is_subscribed.set()
    client.subscribe("bench/+", qos=1)
    is_subscribed.wait()


def subscribe(host: str, port: int, job: Job, tally: Tally) -> None:
    def start() -> None:
        expected, last, times = tally.expect(payloads), payloads[-1], tally.times if job.rate else None

        def on_message(client: Client, user_data: object, message: MQTTMessage) -> None:
            if times is not None:
                times.append(time.monotonic())
            if message.payload != (payload := next(expected)):
                ends.put(mismatch(message.payload))
            elif payload is last:
                ends.put(None)

        listen(host, port, on_message)

    payloads = [payload for _, payload in job.messages()]
    ends: queue.Queue[Exception | None] = queue.Queue()
    for _ in range(job.subscribers):
        start()
    say("ready")
    for _ in range(job.subscribers):
        if failure := ends.get():
            raise failure
    tally.report("done")


def collect(host: str, port: int, job: Job, tally: Tally) -> None:
    """Note the number of each message that comes, in whatever order, until the process is ended."""
    listen(host, port, lambda _, __, message: tally.numbers.append(int.from_bytes(message.payload[:8])))
    say("ready")


def idle(host: str, port: int, job: Job) -> None:
    """Keep `job.count` clients connected, each with a subscription of its own, and fail if one loses that.

    One loop serves them all, because paho's own would take a thread and three descriptors for each.
    """

    def add_client() -> None:
        client, topic = Client(CallbackAPIVersion.VERSION2), f"idle/{len(clients)}"
        client.on_connect = lambda *_: client.subscribe(topic, qos=1)
        client.on_subscribe = lambda _, __, ___, codes, ____: on_subscribed(codes[0].is_failure)
        client.on_disconnect = lambda *_: sys.exit("the broker has closed a connection")
        client.connect(host, port, keepalive=15)
        # A reset frees the port at once. In TIME_WAIT, the clients of three runs would use up all ports.
        client.socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        selector.register(client.socket(), selectors.EVENT_READ, client)
        clients.append(client)

    def on_subscribed(is_refused: bool) -> None:
        if is_refused:
            sys.exit("the broker has refused a subscription")
        if next(subscribed) == job.count:
            say("ready")

    clients: list[Client] = []
    selector, subscribed, start = selectors.DefaultSelector(), count(1), time.monotonic()
    for turn in count():
        while len(clients) < min(job.count, job.rate * (time.monotonic() - start)):
            add_client()
        for client in clients[turn % IDLE_TURNS :: IDLE_TURNS]:
            client.loop_misc()  # This sends a PINGREQ if one is due.
        time.sleep(1 / IDLE_TURNS)
        for key, _ in selector.select(0):
            key.data.loop_read()
            key.data.loop_write()
