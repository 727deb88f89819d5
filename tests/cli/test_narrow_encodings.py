"""Text that the output's encoding lacks is spelled out, and data passes as it is."""

import os

import pytest

from pubsub_udp import blocking

TOPIC = "温度/a"
SPELLED_OUT = rb"\u6e29\u5ea6"


@pytest.fixture(params=["ascii", "latin-1"])
def narrow(cli, request, tmp_path):
    cli.environment["PYTHONIOENCODING"] = request.param
    cli.broker("-v", "--name", TOPIC, "--store", str(tmp_path / "store"), "--history", "1")
    with blocking.connect(cli.environment["PUBSUB_UDP_BROKER"], name=TOPIC) as client:
        client.subscribe(TOPIC, durable=TOPIC)
        client.publish(TOPIC, TOPIC)
        client.flush()
        yield cli


def test_tables_spell_it_out_and_data_stays_utf_8(narrow):
    assert SPELLED_OUT in narrow.run("status").stdout
    assert b"/none' does not exist" in narrow.run("topic", "drop", f"{TOPIC}/none").stderr
    assert narrow.run("topic", "list").stdout == f"{TOPIC}\n".encode()
    assert narrow.run("sub", TOPIC, "--history", "1", "-C", "1").stdout == f"{TOPIC}\n".encode()


def test_a_terminal_gets_only_its_own_encoding(narrow):
    reading, terminal = os.openpty()
    with open(reading, "rb") as screen, open(terminal, "wb"):
        for words in (["topic", "list"], ["sub", TOPIC, "--history", "1", "-C", "1"]):
            assert narrow.start(*words, stdout=terminal).wait() == 0
            assert screen.readline().startswith(SPELLED_OUT)
