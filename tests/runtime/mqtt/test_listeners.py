"""Real clients reach an embedded broker over every kind of link, on both event loops."""

import asyncio
import socket
import ssl
from functools import partial

import pytest
import trio
from paho.mqtt.client import MQTTv5, MQTTv311

import pubsub_udp
from pubsub_udp import aio, blocking
from tests.keys import MASTER
from tests.processes import wait_for
from tests.runtime.mqtt.clients import (
    CONNECT,
    PINGREQ,
    PINGRESP,
    Paho,
    answer_to,
    connected,
    dial,
    read_to_end,
    upgrade_request,
)

ANY = "127.0.0.1:0"
LARGE = bytes(range(256)) * 2000  # This needs several reads, TLS records and frames.


def on_trio(scene, **options):
    """Run the scene in a thread beside a broker, and return the broker's status after it."""

    async def main():
        async with pubsub_udp.Broker(ANY, **{"mqtt": ANY, "mqtt_ws": ANY, **options}) as broker:
            await trio.to_thread.run_sync(scene, broker)
            return broker.status()

    return trio.run(main)


def on_asyncio(scene, **options):
    async def main():
        async with aio.Broker(ANY, mqtt=ANY, mqtt_ws=ANY, **options) as broker:
            await asyncio.to_thread(scene, broker)
            return broker.status()

    return asyncio.run(main())


@pytest.mark.parametrize("run", [on_trio, on_asyncio])
@pytest.mark.parametrize("link", ["mqtt", "mqtts", "ws", "wss"])
def test_paho_and_a_native_client_hear_each_other(run, link, certificate, key_file):
    is_websocket, tls = link.startswith("ws"), certificate if link in ("mqtts", "wss") else None

    def scene(broker):
        address = broker.mqtt_ws_address if is_websocket else broker.mqtt_address
        paho = partial(Paho, address, websocket=is_websocket, tls=tls, login=("master", MASTER.mqtt_password))
        with (
            blocking.connect(broker.address, key_file=key_file) as native,
            paho(MQTTv311) as old,
            paho(MQTTv5) as new,
        ):
            subscription = native.subscribe("up")
            for client in (old, new):
                client.subscribe("down")
                for qos, payload in enumerate([b"zero", LARGE, b"two"]):
                    client.publish("up", payload, qos)
                    assert subscription.receive().payload == payload
            for payload in (LARGE, b"small"):
                native.publish("down", payload)
                assert old.receive().payload == new.receive().payload == payload
            status = native.status()
            assert {"mqtt 3.1.1", "mqtt 5"} <= {row["protocol"] for row in status["clients"]}
            assert [row["link"] for row in status["routes"]].count(link) == 2

    counts = run(scene, key_file=key_file, **(tls._asdict() if tls else {}))["mqtt"]
    assert (counts["received"], counts["sent"]) == (6, 4)


def test_a_wrong_password_is_told_so(key_file):
    def scene(broker):
        for login in (None, ("master", "guess")):
            with Paho(broker.mqtt_address, login=login) as client:
                assert client.connack.is_failure

    on_trio(scene, key_file=key_file)


def test_a_store_confirms_and_ipv6_works(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")

    def scene(broker):
        with Paho(broker.mqtt_address) as tcp, Paho(broker.mqtt_ws_address, websocket=True) as websocket:
            websocket.subscribe("t")
            tcp.publish("t", b"kept")
            assert websocket.receive().payload == b"kept"

    on_trio(scene, mqtt="[::1]:0", mqtt_ws="[::1]:0", store=tmp_path / "store")


def test_a_client_at_the_wrong_port_is_explained_and_disturbs_nobody(certificate, caplog):
    def scene(broker):
        with connected(broker.mqtt_address) as bystander:
            answer_to(broker.mqtt_address, b"\xff" * 100)
            answer_to(broker.mqtt_address, upgrade_request())
            answer_to(broker.mqtt_ws_address, CONNECT)
            assert b" 403 " in answer_to(broker.mqtt_ws_address, upgrade_request("https://site.example"))
            assert b" 400 " in answer_to(broker.mqtt_ws_address, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            with pytest.raises(OSError):
                Paho(broker.mqtt_address, tls=certificate)
            bystander.sendall(PINGREQ)
            assert bystander.recv(2) == PINGRESP

    on_trio(scene)
    for words in (
        "port of --mqtt-ws",
        "does not use WebSocket",
        "--mqtt-origin 'https://site",
        "no --tls-cert",
    ):
        assert words in caplog.text


def test_a_failed_tls_handshake_is_explained(certificate, caplog):
    def scene(broker):
        assert answer_to(broker.mqtt_address, CONNECT) == b""
        with dial(broker.mqtt_address) as sock, pytest.raises(ssl.SSLCertVerificationError):
            ssl.create_default_context().wrap_socket(sock, server_hostname="localhost")
        wait_for(lambda: "unknown ca" in caplog.text, "the client's alert")

    on_trio(scene, **certificate._asdict())
    assert "needs mqtts://" in caplog.text


def test_a_refusal_reaches_a_client_that_goes_on_sending(key_file):
    def scene(broker):
        assert answer_to(broker.mqtt_address, CONNECT + PINGREQ * 500_000)[:3] == b"\x20\x02\x00"

    on_trio(scene, key_file=key_file)


def test_what_a_client_sent_before_it_hung_up_is_published():
    def scene(broker):
        with Paho(broker.mqtt_address) as reader:
            reader.subscribe("t")
            with dial(broker.mqtt_address) as sock:
                sock.sendall(CONNECT + b"".join(b"\x30\x07\x00\x01t%04d" % number for number in range(500)))
                sock.shutdown(socket.SHUT_WR)
                read_to_end(sock)
            assert [int(reader.receive().payload) for _ in range(500)] == list(range(500))

    on_trio(scene)


def test_a_subscriber_that_reads_late_gets_everything():
    def scene(broker):
        with connected(broker.mqtt_address) as sock, blocking.connect(broker.address) as native:
            sock.sendall(b"\x82\x06\x00\x01\x00\x01t\x01")
            assert sock.recv(5) == b"\x90\x03\x00\x01\x01"
            for _ in range(12):
                native.publish("t", LARGE)
            native.flush()
            size = 12 * (len(LARGE) + 9)
            with sock.makefile("rb") as stream:
                assert stream.read(size).count(LARGE) == 12

    on_trio(scene)
