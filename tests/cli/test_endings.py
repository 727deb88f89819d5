import signal
import subprocess
import sys

import pytest

from tests.processes import free_address


def complaint(result, status):
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (status, b"", 1), result.stderr
    return result.stderr.decode()


def test_a_port_in_use_is_one_line_and_spares_the_first_brokers_capture(cli, tmp_path):
    capture = tmp_path / "b.pcap"
    address = cli.broker("--pcap", str(capture)).address
    cli.run("pub", "t", "x" * 4000)
    assert "the port is in use" in complaint(
        cli.run("broker", "--listen", address, "--pcap", str(capture)), 1
    )
    assert capture.stat().st_size > 4000


@pytest.mark.parametrize(
    "words", [["pub", "t", "x"], ["pub", "t", "x", "--classic"], ["sub", "t"], ["topic", "list"]]
)
def test_an_unreachable_broker_is_one_line(cli, words):
    address = free_address()
    assert f"cannot reach a broker at {address}" in complaint(
        cli.run(*words, "-b", address, "--timeout=0.2"), 1
    )


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["pub", "t", "x", "-b", "127.0.0.1:port"], 2, "bad address"),
        (["broker", "--listen", "::1"], 2, "needs brackets"),
        (["relay", "127.0.0.1:7", "127.0.0.1:7"], 2, "to itself"),
        (["relay", "127.0.0.1:0", "127.0.0.1:7", "--loss", "101"], 2, "--loss"),
        (["pub", "t"], 2, "either a MESSAGE"),
        (["pub", "t", "x", "-l"], 2, "either a MESSAGE"),
        (["pub", "a/#", "x"], 2, "for subscribing"),
        (["pub", "t", "x", "--timeout", "nan"], 2, "nan"),
        (["sub", "a#"], 2, "column 2"),
        (["pub", "t", "-f", "/dev/zero"], 1, "16 MiB"),
        (["broker", "--listen", "127.0.0.1:0", "--pcap", "/no/such/folder/x"], 1, "cannot write the capture"),
    ],
)
def test_bad_input_is_one_line_with_its_cause(cli, words, status, cause):
    assert cause in complaint(cli.run(*words), status)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_signals_end_every_node_cleanly(cli, number, status):
    broker = cli.broker("-v")
    relay = cli.relay(broker.address)
    subscriber = cli.sub("t", "--name", "s")
    assert subscriber.signal(number).wait() == status
    broker.said("'s' departed: closed")
    assert [node.signal(number).wait() for node in (relay, broker)] == [status, status]


def test_a_publisher_that_is_stopped_does_not_claim_success(cli):
    broker = cli.broker("-v")
    publisher = cli.start("pub", "t", "x", "--repeat", "1000000000")
    broker.said("connected")
    assert publisher.signal(signal.SIGTERM).wait() == 130


@pytest.mark.parametrize("repeat", ["1", "100000"])
def test_a_closed_pipe_ends_the_subscriber_quietly(cli, repeat):
    cli.broker()
    subscriber = cli.sub("t", stdout=subprocess.PIPE)
    cli.run("pub", "t", "x", "--repeat", repeat)
    assert subscriber.process.stdout.readline() == b"x\n"
    subscriber.process.stdout.close()
    assert (subscriber.wait(), subscriber.log) == (0, "subscribed to t\n")


def test_a_subscriber_whose_pipe_is_full_still_ends_on_a_signal(cli):
    cli.broker()
    subscriber = cli.sub("t", stdout=subprocess.PIPE)
    cli.run("pub", "t", "x" * 1000, "--repeat", "1000")
    assert subscriber.signal(signal.SIGINT).wait() == 130


def test_a_full_disk_is_one_line(cli):
    cli.broker()
    with open("/dev/full", "wb") as full:
        subscriber = cli.sub("t", stdout=full)
    cli.run("pub", "t", "x")
    assert (subscriber.wait(), subscriber.log.splitlines()[1:]) == (
        1,
        ["pubsub-udp: No space left on device"],
    )


def test_without_the_analysis_extra_messaging_works_and_analyze_says_what_to_install(cli):
    address = cli.broker().address
    hide = "import sys; sys.modules.update(dict.fromkeys(['pyspark', 'pyarrow', 'numpy', 'pandas']))"

    def run(*words):
        code = f"{hide}; from pubsub_udp.cli.main import main; main()"
        return subprocess.run([sys.executable, "-c", code, *words], capture_output=True)

    assert run("pub", "t", "x", "-b", address).returncode == run("--help").returncode == 0
    assert "[analysis]" in complaint(run("analyze", __file__), 1)
    assert "[analysis]" in complaint(run("demo"), 1)
