import shutil
import time

import pytest

from pubsub_udp import InvalidArgument, SpoolError, Unconfirmed, WrongKey, connect
from pubsub_udp.runtime.key_files import write_key
from pubsub_udp.spool.summary import summarize
from tests.keys import MASTER
from tests.processes import free_address
from tests.runtime.clients import both_loops, every_client


@every_client
async def test_a_spool_takes_messages_without_a_broker_and_the_next_client_sends_them(api, broker, tmp_path):
    async with api.connect(free_address(), spool=tmp_path) as first:
        before = time.time()
        await first.publish("t", b"0", {"unit": "C"})
        after = time.time()
        assert summarize(tmp_path).waiting == first.spooled == 1
        with pytest.raises(Unconfirmed, match="keeps 1 unconfirmed message: cannot reach a broker"):
            await first.flush(timeout=0.05)
        with pytest.raises(SpoolError, match="another client is using the spool"):
            await api.connect(broker.address, spool=tmp_path).__aenter__()
    async with api.connect(broker.address) as listener:
        subscription = await listener.subscribe("t")
        async with api.connect(broker.address, spool=tmp_path) as second:
            await second.publish("t", b"1")
            await second.flush()
        old, new = await anext(subscription), await anext(subscription)
    assert (old.payload, old.attributes, new.payload) == (b"0", {"unit": "C"}, b"1")
    assert old.publisher == new.publisher == first.name and old.stream != new.stream
    assert old.time > before - 0.01 and old.time - after < new.time - old.time and not old.time_uncertain
    assert summarize(tmp_path).waiting == 0


@both_loops
async def test_a_publisher_that_waits_for_room_goes_on_as_messages_are_confirmed(api, broker, tmp_path):
    async with api.connect(broker.address) as listener:
        subscription = await listener.subscribe("t")
        async with api.connect(
            broker.address, spool=tmp_path, spool_size="2k", spool_overflow="wait"
        ) as client:
            for number in range(100):
                await client.publish("t", b"%d" % number)
            await client.flush()
        assert [int((await anext(subscription)).payload) for _ in range(100)] == list(range(100))


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"spool": 3}, "spool must be a path"),
        ({"spool": ""}, "needs a folder"),
        ({"spool": None, "spool_sync": True}, "need its folder"),
        ({"spool_size": "big"}, "must be a size such as"),
        ({"spool_size": 100}, "at least 1,000 bytes"),
        ({"spool_overflow": "newest"}, "'drop', 'wait' or 'refuse'"),
        ({"classic": True}, "has no spool"),
    ],
)
async def test_a_wrong_keyword_is_refused_before_a_folder_is_made(tmp_path, keywords, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        async with connect(free_address(), **{"spool": tmp_path / "spool", **keywords}):
            pass
    assert not any(tmp_path.iterdir())


@every_client
async def test_a_refused_key_shows_in_the_state_and_in_flush_and_costs_no_message(api, broker, tmp_path):
    write_key(key_file := tmp_path / "key", MASTER)
    async with api.connect(broker.address, spool=tmp_path, key_file=key_file) as client:
        with pytest.raises(WrongKey):
            await client.wait_connected()
        await client.publish("t", b"0")
        with pytest.raises(Unconfirmed, match="keeps 1 unconfirmed message: the broker refused the conn"):
            await client.flush()
        assert client.state == "refused"
    assert summarize(tmp_path).waiting == 1


async def test_a_deleted_spool_takes_no_more_and_fails_the_end_of_the_block(tmp_path):
    with pytest.raises(SpoolError, match="was deleted or moved"):
        async with connect(free_address(), spool=tmp_path / "spool") as client:
            await client.publish("t", b"0")
            shutil.rmtree(tmp_path / "spool")
            with pytest.raises(SpoolError, match="was deleted or moved"):
                await client.publish("t", b"1")
    assert client.spooled == 1


async def test_a_tilde_stands_for_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    async with connect(free_address(), spool="~/spool"):
        assert [each.name for each in tmp_path.iterdir()] == ["spool"]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [(".", "is a broker's store"), ("store.db", "is not a folder"), ("store.db/a", "is not a folder")],
)
async def test_a_store_or_a_file_is_no_place_for_a_spool(tmp_path, name, complaint):
    (tmp_path / "store.db").touch()
    with pytest.raises(SpoolError, match=complaint):
        async with connect(free_address(), spool=tmp_path / name):
            pass
