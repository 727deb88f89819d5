"""Keys are made and revoked in bulk, all or nothing, and a keyring stays as its owner wrote it."""

import codecs
import errno
import os
import shlex
import stat
from datetime import date
from pathlib import Path

import click
import pytest

from pubsub_udp.cli.keygen import keygen
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.key_files import key_table, read_key, read_keyring
from tests.keys import key

RING = Path("broker.keys")
A, B, C = (key_table(key(name)) for name in "abc")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RING.write_text(A + B + C)
    RING.chmod(0o600)


def run(line):
    assert keygen.main(shlex.split(line), standalone_mode=False) == 0


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_each_numbered_key_has_its_own_private_file_and_rights_and_is_in_the_keyring():
    run("keys --count 200 --name p --publish 's/{name}/#' --client-name {name} --keyring broker.keys")
    keys = read_keyring(RING).by_name
    assert list(keys) == ["a", "b", "c", *(f"p-{number:03}" for number in range(1, 201))]
    for name in list(keys)[3:]:
        assert (read_key(f"keys/{name}.key"), mode_of(f"keys/{name}.key")) == (keys[name], 0o600)
        expected = key(name, publish=(f"s/{name}/#",), names=(name,))
        assert vars(keys[name]) == vars(expected) | {"secret": keys[name].secret}
    assert mode_of("keys") == 0o700


def test_one_list_makes_keys_and_revokes_them_and_a_new_keyring_is_private():
    Path("list").write_bytes("# the north\r\n roof \r\n\r\nTür 2".encode("utf-8-sig"))
    run("admin.key --keyring new.keys")
    run("keys --names-from list --serve {name}.* --keyring new.keys")
    assert read_keyring("new.keys").by_name["Tür 2"].serve == ("Tür 2.*",)
    run("new.keys --revoke-from list")
    assert (list(read_keyring("new.keys").by_name), mode_of("new.keys")) == (["admin"], 0o600)


def test_a_lone_key_is_filled_in_only_with_a_new_flag(capsys):
    run("x.key --publish {name}")
    assert "{name} was left as it is" in capsys.readouterr().err
    run("y.key --publish {name} --keyring broker.keys")
    assert (read_key("x.key").publish, read_key("y.key").publish) == (("{name}",), ("y",))


@pytest.mark.parametrize(
    ("names", "line", "complaint"),
    [
        ("x\nb", "", "already has the key 'b'"),
        ("x\nx", "", "listed 2 times"),
        ("# none", "", "has 0 names"),
        ("x\ny\x1b", "", "cannot be printed"),
        ("x\n" + "y" * 253, "keys --names-from list --publish t", "cannot write"),
        *((f"x\n{name}", "", "cannot go into") for name in ("../y", "+", "y#", "y*", "$clients")),
        ("x\nold", ". --names-from list --publish t --keyring broker.keys", "old.key exists"),
        ("x", "keys --names-from list --publish t --keyring list", "not valid TOML"),
        ("x", "keys --names-from list --publish t --keyring keys/x.key", "another file"),
        ("x", "keys --names-from list --publish t --keyring locked", "another keygen"),
        ("x", "old.key --names-from list --publish t", "cannot make the folder"),
        ("x", "keys --names-from list", "name the rights"),
        ("x", "keys --names-from list --count 2 --admin", "neither --count"),
        ("x", "b.key --keyring broker.keys", "already has the key 'b'"),
        ("a\nx", "broker.keys --revoke-from list", "lacks the key 'x'"),
        ("a\nb", "broker.keys --revoke-from list --revoke c", "would be empty"),
        ("a", "broker.keys --revoke a --admin", "no flag that makes keys"),
        ("a", "none.keys --revoke a", "cannot read"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(names, line, complaint):
    Path("list").write_text(names)
    Path("old.key").write_text(A)
    Path("locked.lock").touch()
    before = everything()
    with pytest.raises((PubSubError, click.UsageError), match=complaint):
        run(line or "keys --names-from list --publish 's/{name}/#' --keyring broker.keys")
    assert everything() == before


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_at_the_last_step_changes_nothing(monkeypatch, error):
    def fail(descriptor):
        if Path("broker.keys.lock").exists():
            raise error

    before = everything()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((OSError, click.Abort)):
        run("keys --count 3 --publish t --keyring broker.keys")
    assert everything() == before


def test_the_key_files_and_their_folder_are_synced_before_the_keyring(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    run("keys --count 3 --publish t --keyring broker.keys")
    before_keyring = synced[: synced.index(RING.stat().st_ino)]
    assert set(before_keyring) == {
        each.stat().st_ino for each in (*Path("keys").iterdir(), Path("keys"), Path())
    }


def test_a_key_file_that_cannot_be_synced_changes_nothing(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "full")

    before = everything()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(PubSubError, match=r"cannot write .*keys-1\.key: full"):
        run("keys --count 3 --publish t --keyring broker.keys")
    assert everything() == before


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    ],
    ids=["plain", "Notepad", "PowerShell", "big-endian"],
)
def test_a_revocation_leaves_every_other_byte(saved):
    secret = B.splitlines()[2]
    b = f"  [[ key ]]\n{secret}\n# ask Zoë\npublish = [\n  'a/#',\n]\nname = 'b'\n\n"
    before, after = f"# Our keys\n{C}# on the roof\n", f"# [[key]]\n# the cellar\n{A.rstrip()}  # no peer"
    RING.write_bytes(saved(before + b + after))
    run("broker.keys --revoke b")
    assert RING.read_bytes() == saved(f"{before}# revoked 'b' on {date.today()}\n# ask Zoë\n\n{after}")


def test_files_that_were_joined_without_a_last_newline_can_be_edited():
    RING.write_bytes(b"".join(each.rstrip().encode("utf-8-sig") for each in (A, B, C)))
    run("broker.keys --revoke b")
    run("d.key --keyring broker.keys")
    assert list(read_keyring(RING).by_name) == ["a", "c", "d"]


def test_a_keyring_of_inline_tables_is_refused_rather_than_left_with_the_key():
    tables = ("{" + ", ".join(each.splitlines()[1:3]) + "}" for each in (A, B))
    RING.write_text(text := f"key = [{', '.join(tables)}]\n")
    with pytest.raises(PubSubError, match="edit it by hand"):
        run("broker.keys --revoke b")
    assert RING.read_text() == text


def test_a_keyring_keeps_its_link_its_group_and_its_mode():
    group = 12345 if os.geteuid() == 0 else [os.getegid(), *os.getgroups()][-1]
    os.chown(RING, -1, group)
    RING.chmod(0o640)
    Path("link").symlink_to(RING)
    run("link --revoke a --revoke c")
    assert list(read_keyring(RING).by_name) == ["b"]
    assert (Path("link").is_symlink(), RING.stat().st_gid, mode_of(RING)) == (True, group, 0o640)
