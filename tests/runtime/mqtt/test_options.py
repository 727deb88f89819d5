"""A broker whose MQTT flags are wrong or unsafe does not start, and says why."""

import socket
import subprocess
import sys

import pytest

from pubsub_udp import Broker
from pubsub_udp.errors import AddressUnavailable, ConfigError, InvalidArgument
from tests.runtime.mqtt.certificates import write_certificate

ANY = "127.0.0.1:0"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mqtt": "mqtt://localhost"}, "it is a URL"),
        ({"mqtt": ""}, "the host is missing"),
        ({"mqtt": "1883"}, "only a port; write HOST:PORT, such as 127.0.0.1:1883"),
        ({"mqtt": 1883}, "mqtt must be"),
        ({"mqtt": ANY, "tls_cert": "a.crt"}, "needs both"),
        ({"tls_cert": "a.crt", "tls_key": "a.pem"}, "--tls-cert .* needs a listener"),
        ({"mqtt_plain_passwords": True}, "needs a listener"),
        ({"mqtt": ANY, "mqtt_origins": ["*"]}, "needs a WebSocket listener"),
        ({"mqtt_ws": ANY, "mqtt_origins": ["localhost:8000"]}, "bad origin"),
        ({"mqtt_ws": ANY, "mqtt_origins": "http://localhost/page"}, "without a path"),
        ({"mqtt_ws": ANY, "mqtt_origins": [1]}, "SCHEME://HOST"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, words):
    with pytest.raises(InvalidArgument, match=words):
        Broker(**options)


def test_a_faulty_certificate_or_key_is_named(tmp_path, certificate):
    other, locked = write_certificate(tmp_path, "other"), write_certificate(tmp_path, "locked", b"secret")
    (damaged := tmp_path / "damaged.crt").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n")
    for files, words in (
        (certificate._replace(tls_key=tmp_path / "gone"), "--tls-key: cannot read .*gone"),
        (certificate._replace(tls_cert=certificate.tls_key), "--tls-cert: .* holds no certificate"),
        (certificate._replace(tls_key=certificate.tls_cert), "--tls-key: .* holds no private key"),
        (certificate._replace(tls_key=other.tls_key), "does not belong to the certificate"),
        (certificate._replace(tls_cert=damaged), "cannot use .*damaged.crt"),
        (locked, "is encrypted"),
    ):
        with pytest.raises(ConfigError, match=words):
            Broker(mqtt=ANY, **files._asdict())


@pytest.mark.parametrize("listener", ["mqtt", "mqtt_ws"])
async def test_beyond_loopback_it_needs_keys_and_they_need_tls(listener, key_file):
    for options, words in (
        ({}, "--key-file, listen on loopback, or allow that with --open"),
        ({"key_file": key_file}, "--tls-cert .* --mqtt-plain-passwords"),
        ({"key_file": key_file, "open": True}, "in the clear"),
    ):
        with pytest.raises(InvalidArgument, match=words):
            async with Broker(ANY, **{listener: "0.0.0.0:0"}, **options):
                pass


async def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        address = f"127.0.0.1:{busy.getsockname()[1]}"
        with pytest.raises(AddressUnavailable, match=f"{address}: the port is in use"):
            async with Broker(ANY, mqtt=ANY, mqtt_ws=address):
                pass


async def test_a_configuration_file_finds_the_certificate_in_its_own_folder(tmp_path, certificate):
    (config := tmp_path / "broker.toml").write_text(
        f'mqtt-ws = "{ANY}"\nmqtt-origins = ["*"]\ntls-cert = "broker.crt"\ntls-key = "broker.pem"\n'
    )
    async with Broker(ANY, config=config) as broker:
        assert broker.mqtt_address is None and broker.mqtt_ws_address != ANY


def test_a_broker_without_mqtt_imports_no_listener():
    code = "import sys, pubsub_udp.cli.broker as verb; verb.StandaloneBroker(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"wsproto", "pubsub_udp.runtime.mqtt"}.isdisjoint(modules.split())
