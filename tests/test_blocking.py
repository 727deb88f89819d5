"""What only the blocking client has. The tests in `runtime/` run it beside the async clients."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pubsub_udp
from pubsub_udp import blocking
from tests.processes import PATIENCE
from tests.traffic import numbered


@pytest.fixture
def address(cli):
    return cli.broker().address


def test_threads_share_one_client(address):
    def publish(topic):
        for payload in numbered(200):
            client.publish(topic, payload)
        client.flush()

    with (
        blocking.connect(address) as client,
        ThreadPoolExecutor(4) as pool,
        client.subscribe("#") as subscription,
    ):
        list(pool.map(publish, "abcd"))
        messages = [next(subscription) for _ in range(800)]
        assert [[m.payload for m in messages if m.topic == topic] for topic in "abcd"] == [numbered(200)] * 4
        with pytest.raises(TimeoutError):
            subscription.receive(timeout=0.01)


def test_leaving_the_block_confirms_and_ends_other_threads_iteration(address):
    with ThreadPoolExecutor(1) as pool:
        with blocking.connect(address) as client:
            waiting = pool.submit(list, client.subscribe("quiet"))
            client.create_topic("t", history=1)
            client.publish("t", "last")
        assert waiting.result(PATIENCE) == []
    with pytest.raises(pubsub_udp.Closed):
        client.topics()
    with blocking.connect(address) as client:
        assert client.subscribe("t", history=1).receive(PATIENCE).payload == b"last"


def test_a_handler_may_block_and_call_the_client(address):
    with blocking.connect(address) as client:
        with client.serve("count", lambda payload: str(len(client.topics()))):
            client.create_topic("t")
            assert client.request("count") == b"1"
            with pytest.raises(pubsub_udp.InvalidArgument, match="already serves"):
                client.serve("count", bytes)
        with client.serve("quit", sys.exit), pytest.raises(pubsub_udp.RequestFailed, match="exited"):
            client.request("quit")
        with pytest.raises(pubsub_udp.NoServer):
            client.request("count")


def test_ctrl_c_ends_a_waiting_script_and_says_goodbye(cli):
    broker = cli.broker("-v")
    script = f"""
import pubsub_udp, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
with pubsub_udp.blocking.connect({broker.address!r}, name="script") as client:
    subscription = client.subscribe("t")
    print(flush=True)
    next(subscription)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[1].endswith(b"KeyboardInterrupt\n")
    broker.said("'script' departed: closed")
