"""The manual's systemd unit is valid, and its commands start, reload and restart a broker."""

import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from pubsub_udp import WrongKey, blocking
from tests.processes import COMMAND, PATIENCE

MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "production.md"


@pytest.fixture
def unit(tmp_path):
    """Return the unit, with its program, files and address moved to where a test may have them."""
    text = re.search(r"```ini\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    for there, here in {
        "/opt/pubsub-udp/bin/pubsub-udp": shlex.join(COMMAND),
        "/etc/pubsub-udp": str(tmp_path),
        f"/var/lib/{setting(text, 'StateDirectory')}": str(tmp_path / "state"),
        "0.0.0.0:50003": "127.0.0.1:0",
    }.items():
        assert there in text
        text = text.replace(there, here)
    return text


def setting(unit, name):
    return re.search(f"^{name}=(.*)", unit.replace("\\\n", " "), re.MULTILINE)[1]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this machine has no systemd")
def test_systemd_finds_no_fault_in_the_unit(unit, tmp_path):
    (path := tmp_path / "pubsub-udp.service").write_text(unit)
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, timeout=PATIENCE)
    assert (result.returncode, path.name.encode() in result.stderr) == (0, False), result.stderr


def test_the_unit_reloads_revoked_keys_and_keeps_its_store(unit, cli, tmp_path):
    def start():
        broker = cli.start(*shlex.split(setting(unit, "ExecStart"))[len(COMMAND) :])
        return broker, broker.said("listening on ")

    keyring, keys = tmp_path / "broker.keys", tmp_path / "p"
    rights = ["--publish={name}", "--subscribe={name}"]
    assert cli.run("keygen", keys, "--count=3", *rights, "--keyring", keyring).returncode == 0
    (tmp_path / "state").mkdir()
    broker, address = start()
    assert cli.run("keygen", keyring, "--revoke=p-1", "--revoke=p-3").returncode == 0
    reload = setting(unit, "ExecReload").replace("$MAINPID", str(broker.process.pid))
    subprocess.run(shlex.split(reload), check=True, timeout=PATIENCE)
    broker.said("reloaded the keys")
    with pytest.raises(WrongKey), blocking.connect(address, key_file=keys / "p-3.key"):
        pass
    broker.said("the key 'p-3' has been revoked")
    with blocking.connect(address, key_file=keys / "p-2.key") as client:
        client.subscribe("p-2", durable="d")
    assert broker.signal(signal.SIGTERM).wait() == 0
    with blocking.connect(start()[1], key_file=keys / "p-2.key") as client:
        assert [row["name"] for row in client.durables()] == ["d"]
