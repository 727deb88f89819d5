"""Short runs of the crash proofs, and the ring of `make ring`."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.processes import PATIENCE

ROOT = Path(__file__).parents[2]


@contextmanager
def tool(name, *arguments):
    """SIGTERM lets it end its brokers."""
    command = [sys.executable, "-m", f"tools.{name}", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def prove(*arguments):
    with tool("prove_crashes", *arguments) as process:
        output, _ = process.communicate(timeout=3 * PATIENCE)
    assert process.returncode == 0
    return output


@pytest.mark.slow
def test_a_storing_broker_is_killed_under_load_and_every_message_comes_once():
    assert re.match(r"3 kills .* each delivered once and in order", prove("store", "--kills=3"))


@pytest.mark.slow
@pytest.mark.parametrize(("how", "keep"), [("kill", "memory"), ("stop", "store")])
def test_an_owner_and_its_heir_end_in_mid_stream_and_every_message_comes_once(how, keep):
    output = prove("ring", f"--signal={how}", f"--keep={keep}", "--max-pause=inf")
    assert "each delivered once and in order" in output


def test_the_local_ring_can_be_used_as_it_says_and_ends_its_brokers(cli):
    def read_until(text):
        return "".join(iter(lambda: "" if text in (line := process.stdout.readline()) else line, ""))

    with tool("local_ring", "--members=3", "--port=0") as process:
        said = read_until("Ctrl-C ends")
        cli.environment["PUBSUB_UDP_BROKER"] = re.search(r"PUBSUB_UDP_BROKER=(\S+)", said)[1]
        reader = cli.sub("news", "--durable", "reader", "-C", "1")
        os.kill(int(re.search(r"kill -9 (\d+)", said)[1]), signal.SIGKILL)
        assert cli.run("pub", "news", "still here", "--timeout", str(PATIENCE)).returncode == 0
        assert (reader.wait(), reader.output) == (0, b"still here\n")
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    pids = re.findall(r"pid (\d+)", said)
    assert len(pids) == 3
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)
