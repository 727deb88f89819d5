import json
import signal
import socket
import stat
from urllib.request import ProxyHandler, build_opener

import pytest

from pubsub_udp import blocking
from pubsub_udp.runtime.key_files import read_key
from pubsub_udp.wire.classic import ClassicPacket, encode_classic
from pubsub_udp.wire.header import Kind
from tests.keys import MASTER, key
from tests.processes import wait_for
from tests.runtime.test_key_files import saved

WRITER, READER = key("writer", publish=("sensors/#",)), key("reader", subscribe=("sensors/#",))


@pytest.fixture
def files(tmp_path):
    keys = {each.name: [each] for each in (MASTER, WRITER, READER, key("stranger"))}
    keys["ring"] = [MASTER, WRITER, READER]
    return {name: saved(tmp_path / f"{name}.key", *held) for name, held in keys.items()}


def complaint(result, status=1):
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, result.stdout) == (status, b""), line
    return line


def test_keygen_makes_a_private_file_with_all_rights_and_never_overwrites_it(cli, tmp_path):
    path = tmp_path / "admin.key"
    result = cli.run("keygen", path)
    made = read_key(path)
    assert complaint(result, 0) == f"wrote the key 'admin' to {path}, with all rights"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert vars(made) == vars(MASTER) | {"name": "admin", "secret": made.secret}
    assert "exists" in complaint(cli.run("keygen", path))
    assert read_key(path) == made


def test_keygen_gives_only_the_rights_that_are_named(cli, tmp_path):
    flags = "--name g --publish a/# --publish b --subscribe c/+ --serve d.* --call e --client-name g-*"
    assert "all rights" not in complaint(cli.run("keygen", tmp_path / "a", *flags.split()), 0)
    made = vars(read_key(tmp_path / "a"))
    rights = {"publish": ("a/#", "b"), "subscribe": ("c/+",), "serve": ("d.*",), "call": ("e",)}
    assert made == vars(key("g", names=("g-*",), **rights)) | {"secret": made["secret"]}
    assert "a/#/b" in complaint(cli.run("keygen", tmp_path / "b", "--publish", "a/#/b"), 2)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("right", ["admin", "peer"])
def test_a_switch_of_keygen_gives_its_right_alone(cli, tmp_path, right):
    assert cli.run("keygen", tmp_path / "k", f"--{right}").returncode == 0
    made = vars(read_key(tmp_path / "k"))
    assert made == vars(key("k", **{right: True})) | {"secret": made["secret"]}


def test_keys_carry_messages_within_their_rights_and_a_capture_shows_none(cli, files, tmp_path):
    broker = cli.broker("--key-file", files["ring"], "--pcap", tmp_path / "a.pcap")
    reader = cli.sub("sensors/#", "--key-file", files["reader"], "--name", "listener", "-C", "1")
    assert "reader" in cli.run("status", "--key-file", files["master"]).stdout.decode()
    cli.environment["PUBSUB_UDP_KEY_FILE"] = str(files["writer"])
    assert "the key 'writer' may not publish on 'alarms'" in complaint(cli.run("pub", "alarms", "x"))
    assert "the key 'writer' may not subscribe to '#'" in complaint(cli.run("sub", "#"))
    assert "the key 'writer' may not administer" in complaint(cli.run("status"))
    assert cli.run("pub", "sensors/a", "confidential").returncode == 0
    assert (reader.wait(), reader.output) == (0, b"confidential\n")
    assert broker.signal(signal.SIGTERM).wait() == 0
    capture = (tmp_path / "a.pcap").read_bytes()
    assert len(capture) > 10_000
    assert not [word for word in (b"confidential", b"sensors", b"listener", b"writer") if word in capture]


def test_a_missing_wrong_or_unexpected_key_is_named(cli, files):
    cli.broker("--key-file", files["master"])
    assert "needs a key; give one with --key-file" in complaint(cli.run("pub", "t", "x"))
    assert "does not know this key" in complaint(cli.run("sub", "t", "--key-file", files["stranger"]))
    cli.broker()
    assert "it has no keys" in complaint(cli.run("pub", "t", "x", "--key-file", files["master"]))


def test_sighup_ends_a_removed_key_and_a_faulty_file_changes_nothing(cli, files):
    broker = cli.broker("--key-file", files["ring"])
    removed, kept = (
        cli.sub("sensors/#", "--key-file", files[name], "-C", "2") for name in ("reader", "master")
    )
    files["ring"].write_text("[[key]")
    assert "not valid TOML" in broker.signal(signal.SIGHUP).said("kept the old keys")
    assert cli.run("pub", "sensors/a", "one", "--key-file", files["writer"]).returncode == 0
    wait_for(lambda: removed.output)

    saved(files["ring"], MASTER, WRITER)
    broker.signal(signal.SIGHUP).said("reloaded the keys")
    assert (removed.wait(), removed.output) == (1, b"one\n")
    assert "does not know this key" in removed.log.splitlines()[-1]
    assert cli.run("pub", "sensors/a", "two", "--key-file", files["writer"]).returncode == 0
    assert (kept.wait(), kept.output) == (0, b"one\ntwo\n")


def test_beyond_loopback_a_broker_needs_keys_or_open(cli):
    line = complaint(cli.run("broker", "--listen", "0.0.0.0:0"), 2)
    assert "--key-file" in line and "--open" in line


@pytest.mark.parametrize(
    ("host", "flags", "speaks_classic"),
    [
        ("127.0.0.1", [], True),
        ("127.0.0.1", ["--no-classic"], False),
        ("127.0.0.1", ["--key-file"], False),
        ("0.0.0.0", ["--key-file"], False),
        ("0.0.0.0", ["--open"], False),
        ("0.0.0.0", ["--open", "--classic"], True),
    ],
)
def test_the_classic_dialect_is_off_with_keys_and_beyond_loopback(cli, files, host, flags, speaks_classic):
    key_file = files["master"] if "--key-file" in flags else None
    broker = cli.broker(*flags, *([key_file] if key_file else []), listen=f"{host}:0")
    port = int(broker.address.rpartition(":")[2])
    with socket.socket(type=socket.SOCK_DGRAM) as classic:
        classic.sendto(encode_classic(ClassicPacket(Kind.CREATION, 0, 0, b"t"), True), ("127.0.0.1", port))
        with blocking.connect(f"127.0.0.1:{port}", key_file=key_file) as client:
            assert client.topics() == (["t"] if speaks_classic else [])
            assert client.status()["dropped"]["classic_off"] == (not speaks_classic)


def test_classic_and_a_key_cannot_be_asked_for_together(cli, files):
    for verb in (["broker", "--listen", "127.0.0.1:0"], ["pub", "t", "x", "-b", "127.0.0.1:9"]):
        line = complaint(cli.run(*verb, "--classic", "--key-file", files["master"]), 2)
        assert "the classic dialect has no keys" in line


def test_status_and_metrics_count_limits_and_wrong_keys(cli, files, tmp_path):
    (tmp_path / "a.toml").write_text(
        'key-file = "master.key"\nmax-subscriptions = 1\nmetrics = "127.0.0.1:0"'
    )
    broker = cli.broker("--config", tmp_path / "a.toml")
    assert "needs a key" in complaint(cli.run("status"))
    cli.environment["PUBSUB_UDP_KEY_FILE"] = str(files["master"])
    assert "max_subscriptions" in complaint(cli.run("sub", "a", "b"))
    shown = cli.run("status").stdout.decode()
    assert ["max_subscriptions", "1", "1"] in [line.split() for line in shown.splitlines()]
    assert "wrong key" in shown and "max_topics" not in shown
    limits = json.loads(cli.run("status", "--json").stdout)["limits"]
    with build_opener(ProxyHandler({})).open(broker.said("metrics at ")) as response:
        metrics = dict(line.rsplit(" ", 1) for line in response.read().decode().splitlines())
    for setting, row in limits.items():
        assert float(metrics[f'pubsub_udp_limit_met_total{{setting="{setting}"}}']) == row["met"]
    assert float(metrics['pubsub_udp_dropped_total{reason="wrong_key"}']) >= 1
    assert float(metrics['pubsub_udp_dropped_total{reason="classic_off"}']) == 0
