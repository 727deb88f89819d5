import codecs
import os
from base64 import b64encode

import pytest

import pubsub_udp
from pubsub_udp import ConfigError, NotPermitted, WrongKey
from pubsub_udp.runtime.key_files import new_key, read_key, read_keyring, write_key
from tests.keys import MASTER, key

GATE = key("gate ü", publish=("sensors/#",), names=("gate-*",))
SECRET = b64encode(GATE.secret).decode()


def saved(path, *keys):
    """As `cat` would join them."""
    parts = []
    for each in keys:
        path.unlink(missing_ok=True)
        write_key(path, each)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    return path


def test_a_key_is_read_as_it_was_written(tmp_path):
    odd = new_key('a "b" \\ 温度 \U0001f511', subscribe=("a b/+",), call=("x.*",), admin=True)
    assert read_key(saved(tmp_path / "a", odd)) == odd
    assert odd.secret != new_key(odd.name).secret
    assert "secret" not in repr(odd)


SAVINGS = {
    "plain": lambda text: text.encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "no last newline": lambda text: text.rstrip().encode(),
    "no last newline, with a mark": lambda text: text.rstrip().encode("utf-8-sig"),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_are_read_and_joined_however_an_editor_saved_them(tmp_path, saving):
    path = tmp_path / "a"
    parts = [SAVINGS[saving](saved(path, each).read_text()) for each in (MASTER, GATE)]
    path.write_bytes(parts[1])
    assert read_key(path) == GATE
    path.write_bytes(b"".join(parts))
    assert list(read_keyring(path).by_name.values()) == [MASTER, GATE]


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (SECRET, SECRET[:24], "key 1: a secret has 32 bytes, not 18; was it cut short"),
        (SECRET, SECRET[:-2], "key 1: Invalid base64.*secret"),
        (f'"{SECRET}"', SECRET, r"not valid TOML.*line 3"),
        (f'{SECRET}"', SECRET, r"not valid TOML.*line 3"),
        (f'secret = "{SECRET}"', f'"{SECRET}" = 1', "key 1: there is no field with a name of 44"),
        (f'secret = "{SECRET}"', "", "key 1: .*`secret`"),
        ("publish", "pubish", "no field 'pubish'; did you mean 'publish'"),
        ('["sensors/#"]', '"sensors/#"', "key 1: .*array.*publish"),
        ("sensors/#", "#/sensors", "key 1: .*#/sensors"),
        ("gate-*", "*-gate", r"a \* can only stand at the end"),
        ("admin = false", 'admin = "no"', "key 1: .*bool.*admin"),
        ("[[key]]", "[key]", "is not a key file.*keygen"),
        ("[[key]]", "", "is not a key file.*keygen"),
    ],
)
def test_a_mistake_is_named_and_the_secret_is_not(tmp_path, before, after, cause):
    path = saved(tmp_path / "gate.key", GATE)
    path.write_text(path.read_text().replace(before, after))
    with pytest.raises(ConfigError, match=f"gate.key.*{cause}") as caught:
        read_key(path)
    assert SECRET[:12] not in str(caught.value)


def test_what_is_no_single_key_is_refused(tmp_path):
    for path, cause in [
        (tmp_path / "missing", "cannot read"),
        (tmp_path, "cannot read"),
        (saved(tmp_path / "empty"), "is not a key file"),
        (saved(tmp_path / "twice", GATE, GATE), "two keys are named"),
        (saved(tmp_path / "ring", GATE, MASTER), "holds 2 keys; give a client the file of its own key"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read_key(path)


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_a_file_that_everyone_can_read_draws_a_warning(tmp_path, caplog):
    path = saved(tmp_path / "a", GATE)
    read_key(path)
    assert not caplog.text
    path.chmod(0o644)
    read_key(path)
    assert "chmod 600" in caplog.text


@pytest.mark.trio
@pytest.mark.parametrize("in_process", [False, True])
async def test_the_library_takes_keys_and_reloads_them(tmp_path, in_process):
    keyring, gate = saved(tmp_path / "ring", MASTER, GATE), saved(tmp_path / "gate", GATE)
    async with pubsub_udp.Broker("127.0.0.1:0", key_file=keyring) as broker:
        target = broker if in_process else broker.address
        with pytest.raises(WrongKey, match="needs a key"):
            async with pubsub_udp.connect(target):
                pass
        with pytest.raises(WrongKey, match="does not know this key"):
            async with pubsub_udp.connect(target, key_file=gate) as client:
                await client.publish("sensors/a", b"1")
                await client.flush()
                with pytest.raises(NotPermitted, match="may not subscribe to 'sensors/a'"):
                    await client.subscribe("sensors/a")
                (row,) = broker.status()["clients"]
                assert (row["name"][:5], row["key"]) == ("gate-", GATE.name)
                saved(keyring, MASTER)
                broker.reload_keys()
                await client.wait_stopped()
