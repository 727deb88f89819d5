"""The broker's log has times and levels, as text and as JSON, and scripts still find `listening on`."""

import json
import logging
import os
import re
import signal
import sys
import warnings
from datetime import UTC, datetime

import click
import pytest

from pubsub_udp import WrongKey, blocking
from pubsub_udp.cli import queued_stderr
from pubsub_udp.cli.broker_log import broker_log
from pubsub_udp.errors import ConfigError
from pubsub_udp.runtime.key_files import write_key
from tests.keys import MASTER
from tests.processes import wait_for

log = logging.getLogger("pubsub_udp")
HOSTILE = 'a\n<3>"\x1b[2J\x7f%s\u202e'
TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z"


@pytest.fixture(autouse=True)
def former_level():
    level = log.level
    yield
    log.setLevel(level)


def lines_of(capfd):
    return re.sub(TIME, "TIME", capfd.readouterr().err).splitlines()


def test_a_real_broker_logs_each_event_as_json_with_its_fields(cli, tmp_path):
    write_key(keys := tmp_path / "keys", MASTER)
    began = datetime.now(UTC).replace(microsecond=0)
    broker = cli.start("broker", "--listen=127.0.0.1:0", "--key-file", keys, "--log-format=json")
    broker.said("listening on ")
    address = json.loads(broker.log.splitlines()[0])["address"]
    with blocking.connect(address, name=HOSTILE, key_file=keys):
        pass
    with pytest.raises(WrongKey), blocking.connect(address, name=HOSTILE):
        pass
    broker.signal(signal.SIGHUP).said("reloaded the keys")
    assert broker.signal(signal.SIGTERM).wait() == 0
    assert all(line.isprintable() for line in broker.log.split("\n"))
    rows = [json.loads(line) for line in broker.log.splitlines()]
    assert all(began <= datetime.fromisoformat(row["time"]) <= datetime.now(UTC) for row in rows)
    events = {row["event"]: row for row in rows}
    assert list(events) == [
        "listening",
        "started",
        "arrived",
        "departed",
        "refused",
        "keys reloaded",
        "stopping",
    ]
    for event, expected in {
        "arrived": ["info", "connected", HOSTILE, "master"],
        "departed": ["info", "closed", HOSTILE, "master"],
        "refused": ["warning", "missing key", HOSTILE, None],
    }.items():
        assert [events[event][field] for field in ("level", "reason", "client", "key")] == expected
        assert re.fullmatch(r"127\.0\.0\.1:\d+", events[event]["address"])


def test_a_real_broker_logs_arrivals_as_text_by_default_after_a_bare_first_line(cli):
    broker = cli.broker("--peer", cli.broker().address)
    with blocking.connect(broker.address, name=HOSTILE):
        wait_for(lambda: "arrived" in broker.log)
    first, *others = broker.log.removesuffix("\n").split("\n")
    assert first == f"listening on {broker.address}"
    assert all(re.match(f"{TIME} INFO ", line) and line.isprintable() for line in others)
    assert f" INFO {HOSTILE!r} arrived: connected (127.0.0.1:" in broker.log


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        ("info", ["TIME INFO early", "TIME WARNING a\\nb", "TIME ERROR c"]),
        ("warning", ["TIME WARNING a\\nb", "TIME ERROR c"]),
        ("error", ["TIME ERROR c"]),
    ],
)
def test_the_level_leaves_lines_out_but_never_the_address(capfd, level, expected):
    with broker_log("text", level) as output:
        log.info("early")
        output.announce_ready("h:1", "h:2")
        log.warning("%s", "a\nb")
        log.error("c")
    assert lines_of(capfd) == ["listening on h:1", "metrics at http://h:2/metrics", *expected]


@pytest.mark.parametrize("is_the_journal", [True, False])
def test_only_the_journal_gets_priorities(capfd, monkeypatch, is_the_journal):
    found = os.fstat(sys.stderr.fileno())
    monkeypatch.setenv("JOURNAL_STREAM", f"{found.st_dev}:{found.st_ino + (not is_the_journal)}")
    with broker_log("text", "info"):
        for level in (logging.INFO, logging.WARNING, logging.ERROR):
            log.log(level, "x")
    starts = [line.partition("TIME")[0] for line in lines_of(capfd)]
    assert starts == (["<6>", "<4>", "<3>"] if is_the_journal else [""] * 3)


@pytest.mark.filterwarnings("always")
def test_a_library_a_warning_and_a_failure_are_json_too(capfd):
    with pytest.raises(click.exceptions.Exit) as raised, broker_log("json", "info"):
        logging.getLogger("library").error("broken", exc_info=ValueError("why"))
        warnings.warn("old", stacklevel=1)
        raise ConfigError("no such file")
    library, warning, failure = map(json.loads, lines_of(capfd))
    assert (library["message"], library["event"]) == ("broken\nValueError: why", None)
    assert "UserWarning: old" in warning["message"]
    assert failure == {"time": "TIME", "level": "error", "message": "no such file", "event": "failed"}
    assert raised.value.exit_code == 1


def test_dropped_lines_are_counted_in_json(capfd, monkeypatch):
    monkeypatch.setattr(queued_stderr, "MAX_WAITING", 1)
    with broker_log("json", "info") as output:
        while not output.dropped_lines():
            log.warning("x")
    rows = map(json.loads, lines_of(capfd))
    assert sum(row["count"] for row in rows if row["event"] == "log lines dropped") == output.dropped_lines()
