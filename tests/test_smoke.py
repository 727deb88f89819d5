"""Uses every dependency through the command line. `make minimum` runs this on their oldest versions."""

import json
import signal
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from pubsub_udp.cli.main import VERBS
from tests.cli.test_terminals import Screen
from tests.processes import PATIENCE, SHORT_LIVED_JAVA

SAMPLE = Path(__file__).parents[1] / "pcaps/lossy.pcap"


@pytest.fixture
def cli(cli):
    """Each process starts afresh, so an import that works only after another verb's fails here."""
    cli.is_fresh = True
    return cli


def output_of(cli, *words):
    result = cli.run(*words)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


@pytest.mark.parametrize("words", [[], *([verb] for verb in VERBS)], ids=" ".join)
def test_every_verb_has_help(cli, words):
    assert output_of(cli, *words, "--help").startswith(" ".join(["Usage: pubsub-udp", *words]))


def test_a_broker_with_a_store_keys_and_metrics_passes_a_message(cli, tmp_path):
    key, config = str(tmp_path / "a.key"), tmp_path / "broker.toml"
    output_of(cli, "keygen", key)
    config.write_text('store = "store"\nkey-file = "a.key"\nmetrics = "127.0.0.1:0"\n')
    broker = cli.broker("--config", str(config))
    cli.environment["PUBSUB_UDP_KEY_FILE"] = key
    subscriber = cli.sub("weather/#", "--durable", "d", "-C", "1")
    output_of(cli, "pub", "weather/today", "rain")
    assert (subscriber.wait(), subscriber.output) == (0, b"rain\n")
    assert "weather/today" in output_of(cli, "status")
    with build_opener(ProxyHandler({})).open(broker.said("metrics at "), timeout=PATIENCE) as page:
        assert b'pubsub_udp_topic_published_total{topic="weather/today"} 1' in page.read()
    assert broker.signal(signal.SIGTERM).wait() == 0


def test_flags_keep_their_defaults(cli):
    """Versions of click differ in what they pass for a flag that was not given."""
    cli.broker("--no-offload")
    output_of(cli, "pub", "t", "x", "--classic")
    assert json.loads(output_of(cli, "status", "--json", "--no-offload"))["dropped"]["classic_off"] == 0
    cli.broker("--no-classic")
    assert cli.run("pub", "t", "x", "--classic", "--timeout", "0.2").returncode == 1


def test_a_terminal_carries_out_a_command(cli):
    cli.broker()
    screen = Screen(cli, "publisher")
    with screen.child:
        screen.enter("create weather", "ACK of CREATION")
    assert output_of(cli, "topic", "list") == "weather\n"


@pytest.mark.slow
def test_analyze_writes_a_report_of_a_sample_capture(cli, tmp_path):
    cli.environment |= SHORT_LIVED_JAVA
    result = cli.run(
        "analyze",
        str(SAMPLE),
        "--since",
        "0",
        "--interval",
        "1s",
        "--out",
        str(tmp_path / "out"),
        "--table=messages",
    )
    if b"which is too new" in result.stderr:
        pytest.skip(result.stderr.decode())
    assert result.returncode == 0, result.stderr.decode()
    assert b"lost" in result.stdout
    (page,) = (tmp_path / "out").glob("*.html")
    assert "data:image/svg+xml" in page.read_text(encoding="utf-8")
    assert (tmp_path / "out" / "links.parquet").is_file()
    assert list((tmp_path / "out" / "messages.parquet").glob("*.parquet"))
