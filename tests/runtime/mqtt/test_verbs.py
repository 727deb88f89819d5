"""The command line serves MQTT, to paho and to Mosquitto's clients."""

import json
import resource
import shutil
import signal
import subprocess
from contextlib import ExitStack
from http.client import HTTPConnection

import pytest

from pubsub_udp.runtime.addresses import parse_address
from pubsub_udp.runtime.key_files import key_table
from tests.keys import MASTER, key
from tests.processes import PATIENCE
from tests.runtime.mqtt.certificates import write_certificate
from tests.runtime.mqtt.clients import CONNACK, CONNECT, PINGREQ, PINGRESP, Paho, connected, dial

ANY = "127.0.0.1:0"


def test_the_password_verb_prints_one_password_or_a_table(cli, key_file, tmp_path):
    other = key("other")
    (keyring := tmp_path / "broker.keys").write_text(key_table(MASTER) + key_table(other))
    assert cli.run("mqtt-password", key_file).stdout.decode() == f"{MASTER.mqtt_password}\n"
    assert cli.run("mqtt-password", keyring, "other").stdout.decode() == f"{other.mqtt_password}\n"
    table = cli.run("mqtt-password", keyring).stdout.decode()
    assert table == f"master\t{MASTER.mqtt_password}\nother\t{other.mqtt_password}\n"
    missing = cli.run("mqtt-password", keyring, "nobody")
    assert missing.returncode == 1 and b"no key named 'nobody'" in missing.stderr


@pytest.mark.skipif(not shutil.which("mosquitto_pub"), reason="needs mosquitto-clients")
def test_mosquitto_clients_use_tls_and_a_key_beside_the_native_verbs(cli, certificate, key_file):
    broker = cli.broker("--mqtt", ANY, "--key-file", key_file, *certificate.flags)
    host, port = broker.said("MQTT at mqtts://").split(":")
    login = [
        "-h",
        host,
        "-p",
        port,
        "--cafile",
        certificate.tls_cert,
        "-u",
        "master",
        "-P",
        MASTER.mqtt_password,
    ]
    native = cli.sub("meters/#", "--key-file", key_file, "-C", "2")
    for version, qos in (("mqttv311", "1"), ("mqttv5", "2")):
        flags = [*login, "-V", version, "-q", qos, "-t", f"meters/{version}"]
        subprocess.run(["mosquitto_pub", *flags, "-r", "-m", f"by {version}"], check=True, timeout=PATIENCE)
        got = subprocess.check_output(["mosquitto_sub", *flags, "-C", "1"], timeout=PATIENCE)
        assert got.decode() == f"by {version}\n"
    assert native.wait() == 0
    assert b"by mqttv311" in native.output and b"by mqttv5" in native.output


def test_status_and_metrics_show_mqtt_and_the_shutdown_tells_the_clients(cli):
    broker = cli.broker("--mqtt", ANY, "--mqtt-ws", ANY, "--metrics", ANY)
    with Paho(broker.said("MQTT at ws://"), websocket=True) as client:
        assert broker.log.startswith("listening on ")
        client.publish("t", b"x")
        shown = cli.run("status").stdout.decode()
        assert "mqtt: 1 connection, 0 offline sessions; 1 message received" in shown and "mqtt 5" in shown
        metrics = HTTPConnection(*parse_address(broker.said("metrics at http://").partition("/")[0]))
        metrics.request("GET", "/metrics")
        text = metrics.getresponse().read().decode()
        assert "pubsub_udp_mqtt_connections 1.0" in text and "mqtt_messages_received_total 1.0" in text
        broker.signal(signal.SIGTERM)
        assert client.ending().is_failure
    assert broker.wait() == 0


def test_sighup_brings_a_renewed_certificate_and_keeps_the_old_for_a_faulty_one(cli, certificate, tmp_path):
    broker = cli.start("broker", "--listen", ANY, "--mqtt", ANY, "--log-format", "json", *certificate.flags)
    broker.said('"event": "mqtt"')
    address = json.loads(broker.log.splitlines()[1])["url"].removeprefix("mqtts://")
    with Paho(address, tls=certificate) as earlier:
        renewed = write_certificate(tmp_path)
        broker.signal(signal.SIGHUP).said("reloaded the certificate")
        (tmp_path / "broker.pem").unlink()
        broker.signal(signal.SIGHUP).said("kept the old certificate")
        with Paho(address, tls=renewed) as later:
            later.subscribe("t")
            earlier.publish("t", b"still here")
            assert later.receive().payload == b"still here"


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_without_file_descriptors_new_clients_wait_and_the_others_are_served(cli):
    broker = cli.broker("--mqtt", ANY)
    address = broker.said("MQTT at mqtt://")
    with connected(address) as bystander, ExitStack() as crowd:
        resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        for _ in range(50):
            crowd.enter_context(dial(address))
        broker.said("ulimit -n")
        bystander.sendall(PINGREQ)
        assert bystander.recv(2) == PINGRESP
        with dial(address) as waiting:
            waiting.sendall(CONNECT)
            crowd.close()
            assert waiting.recv(4) == CONNACK
    assert broker.signal(signal.SIGTERM).wait() == 0
    assert broker.log.count("ulimit -n") == 1
