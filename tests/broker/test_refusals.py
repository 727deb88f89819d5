"""The broker logs who comes, goes and is refused, and a flood of refusals leaves few lines."""

import logging
from base64 import b64encode

import pytest

from pubsub_udp.broker import refusals
from pubsub_udp.broker.keys import Keyring
from pubsub_udp.broker.refusals import RefusalLog
from pubsub_udp.sim.world import World
from pubsub_udp.transport.sealed_handshake import key_id_of
from pubsub_udp.wire.control import Code
from tests.keys import MASTER, key

PROBE = key("probe", publish=("sensors/#",), names=("probe-*",))
KEYS = Keyring([MASTER, PROBE])


def attempt(world, name, holder=None):
    client = world.client(name, ("10.0.0.7", 4000), secret=holder.secret if holder else None)
    world.run_until(lambda: client.node.is_connected or client.node.failure)
    return client


def refused(world):
    return [line for line in world.log.lines if line.startswith("refused")]


@pytest.mark.parametrize(
    ("keys", "holder", "line"),
    [
        (KEYS, None, "refused 'c': it has no key"),
        (KEYS, key("stranger"), "refused a caller: its key is unknown"),
        (KEYS, PROBE, "refused 'c': the key 'probe' may not take the name 'c'"),
        (None, PROBE, "refused a caller: it has a key, and this broker has none"),
    ],
)
def test_a_refused_handshake_gets_one_line_with_what_is_known(keys, holder, line):
    world = World(keys=keys)
    attempt(world, "c", holder)
    world.run_for(30)
    assert refused(world) == [f"{line} (10.0.0.7:4000)"]


def test_each_missing_right_gets_one_line_between_the_arrival_and_the_departure():
    world = World(keys=KEYS)
    client = attempt(world, "probe-1", PROBE)
    client.subscribe("#")
    for _ in range(3):
        client.publish("alarms", [b"x"])
    world.run_for(1)
    client.close()
    assert world.log.lines == [
        "'probe-1' arrived: connected (10.0.0.7:4000, key 'probe')",
        "refused 'probe-1': the key 'probe' may not subscribe to '#' (10.0.0.7:4000)",
        "refused 'probe-1': the key 'probe' may not publish on 'alarms' (10.0.0.7:4000)",
        "'probe-1' departed: closed (10.0.0.7:4000, key 'probe')",
    ]


def test_a_revoked_key_is_named_but_its_secret_is_not():
    world = World(keys=KEYS)
    world.broker.set_keys(Keyring([MASTER]), world.now)
    attempt(world, "probe-1", PROBE)
    assert refused(world) == ["refused a caller: the key 'probe' has been revoked (10.0.0.7:4000)"]
    assert b64encode(PROBE.secret).decode() not in "".join(world.log.lines)


def test_a_client_that_keeps_trying_is_counted_hides_no_other_and_is_logged_again_later():
    world = World(keys=KEYS)
    client = attempt(world, "probe-1", PROBE)
    for number in range(50):
        client.subscribe(f"t{number}")
    world.client("other")
    world.run_for(refusals.SUMMARY_INTERVAL + 1)
    assert len(refused(world)) == refusals.LINES_PER_SOURCE + 1 and "'other'" in refused(world)[-1]
    assert world.log.lines[-1] == "left 40 refusals out of the log: 40 missing right"
    world.run_for(refusals.PERIOD)
    client.subscribe("again")
    assert "'again'" in world.log.lines[-1]
    assert sum("out of the log" in line for line in world.log.lines) == 1


@pytest.mark.parametrize(
    ("address_of", "lines"),
    [("10.0.0.1:{}".format, refusals.LINES_PER_SOURCE), ("[fd00::{}]:1".format, refusals.LINES_IN_ALL)],
    ids=["many ports", "many hosts"],
)
def test_a_flood_has_few_lines_and_the_rest_is_counted_exactly(caplog, address_of, lines):
    log = RefusalLog(logging.getLogger("pubsub_udp"))
    log.review(0)
    for number in range(5000):
        log.log_bad_key(Code.WRONG_KEY, address_of(number), 7, None)
    log.review(refusals.SUMMARY_INTERVAL)
    *logged, summary = (record.args for record in caplog.records)
    assert [each["event"] for each in logged] == ["refused"] * lines
    left_out = 5000 - lines
    assert summary == {"event": "refusals left out", "count": left_out, "reasons": {"unknown key": left_out}}


@pytest.mark.parametrize(
    ("revoked", "lines"), [(0, refusals.LINES_PER_SOURCE), (400, refusals.LINES_PER_HOST)]
)
def test_a_host_that_varies_its_key_id_hides_no_other(caplog, revoked, lines):
    keys = [key(f"key-{number}") for number in range(400)]
    log = RefusalLog(logging.getLogger("pubsub_udp"))
    log.note_revocations(Keyring([MASTER, *keys[:revoked]]), Keyring([MASTER]))
    for each in keys:
        log.log_bad_key(Code.WRONG_KEY, "10.0.0.1:1", key_id_of(each.secret), None)
    log.log_bad_key(Code.KEY_NEEDED, "10.0.0.2:1", 0, "other")
    assert [record.args["address"] for record in caplog.records] == ["10.0.0.1:1"] * lines + ["10.0.0.2:1"]
