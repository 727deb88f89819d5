"""`store check`, on the folder of a real broker."""

import json
import signal

import pytest

from pubsub_udp.store.schema import DATABASE


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-shm")}


@pytest.fixture
def filled(cli, tmp_path):
    broker = cli.broker("--store", tmp_path / "store")
    assert cli.run("sub", "t", "--durable", "d", "-W0").returncode == 0
    for payload in ("first payload", "second payload"):
        assert cli.run("pub", "t", payload).returncode == 0
    return broker


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_it_waits_for_the_broker_to_stop_and_then_changes_nothing(cli, filled, tmp_path, ending):
    folder = tmp_path / "store"
    refused = cli.run("store", "check", folder)
    assert refused.returncode == 1 and b"stop it first" in refused.stderr
    filled.signal(ending).wait()
    before, result = files_in(folder), cli.run("store", "check", folder)
    assert result.returncode == 0 and b"messages: 2, in 2 batches" in result.stdout
    assert files_in(folder) == before


def test_it_names_what_is_damaged_and_the_broker_skips_that(cli, filled, tmp_path):
    path = tmp_path / "store" / DATABASE
    filled.signal(signal.SIGTERM).wait()
    path.write_bytes(path.read_bytes().replace(b"first payload", b"first paylo@d"))
    result = cli.run("store", "check", "--json", path.parent)
    report = json.loads(result.stdout)
    assert (result.returncode, report["sound"], report["messages"], report["lost"]) == (1, False, 1, {"t": 1})
    broker = cli.broker("--store", path.parent)
    read = cli.run("sub", "t", "--durable", "d", "-C1")
    assert (read.returncode, read.stdout) == (3, b"second payload\n") and b"store damaged" in read.stderr
    broker.said("store is damaged")


def test_a_folder_without_a_store_is_named_and_not_made(cli, tmp_path):
    result = cli.run("store", "check", tmp_path / "typo")
    assert result.returncode == 1 and b"there is no store" in result.stderr
    assert not (tmp_path / "typo").exists()
