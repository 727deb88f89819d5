"""What only the blocking client has. The tests in `runtime/` run it beside the async clients."""

import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
import trio

import pubsub_udp
from pubsub_udp import blocking
from pubsub_udp.client.publisher import TOPIC_WINDOW
from pubsub_udp.runtime.publish_queue import MAX_QUEUED
from pubsub_udp.wire.batch import PLAIN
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


@contextmanager
def flooding(address, **options):
    """Yield a client whose time slice never ends, so that `publish` takes the queue wherever it may."""
    with blocking.connect(address, **options) as client:
        client._client._runner.publish_slice = 1000
        client.publish("t", b"first")
        yield client


@pytest.mark.both_forms
def test_queued_messages_keep_their_order_options_and_contents_among_other_calls(address):
    with blocking.connect(address, name="reader") as reader, reader.subscribe("t") as subscription:
        with flooding(address) as client:
            payload, attributes = bytearray(b"a"), {"n": 1}
            client.publish("t", payload, attributes)
            payload[0], attributes["n"] = ord("z"), 2
            client.publish("t", "b", to="reader")
            client.publish_nowait("t", "c")
            client.publish("t", "expired", ttl=1e-6)
            client.publish("t", "d", ttl=1000)
            client.publish("t", "e")
        messages = [subscription.receive(PATIENCE) for _ in range(6)]
    assert [each.payload for each in messages] == [b"first", b"a", b"b", b"c", b"d", b"e"]
    assert [each.attributes for each in messages[:3]] == [{}, {"n": 1}, {}] and subscription.missed == 1


def test_a_queued_message_leaves_without_another_call(address):
    with (
        blocking.connect(address) as reader,
        reader.subscribe("t") as subscription,
        flooding(address) as client,
    ):
        client.publish("t", b"second")
        assert [subscription.receive(PATIENCE).payload for _ in range(2)] == [b"first", b"second"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("t", 7), pubsub_udp.InvalidArgument),
        ((["t"], b""), pubsub_udp.InvalidArgument),
        (("t", b"", {"a": None}), pubsub_udp.InvalidArgument),
        (("t", b"", None, -1), pubsub_udp.InvalidArgument),
        (("t", bytes(17 << 20)), pubsub_udp.MessageTooLarge),
        (("t", b"", {"n": 0}), pubsub_udp.NotAdvertised),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_bad_message_in_a_flood_is_refused_by_its_own_call(address, arguments, error):
    with flooding(address) as client:
        if error is pubsub_udp.NotAdvertised:
            client.advertise("t", "n > 0")
        with pytest.raises(error):
            client.publish(*arguments)


def test_the_queue_does_not_let_a_flood_past_the_window(cli):
    broker = cli.broker()
    with pytest.raises(pubsub_udp.Unconfirmed) as failure, flooding(broker.address, timeout=1) as client:
        client.flush()
        broker.signal(signal.SIGKILL).wait()
        accepted = 0
        with pytest.raises(trio.WouldBlock):
            while True:
                client.publish_nowait("t", bytes(10_000))
                accepted += 1
    assert len(failure.value.messages) == accepted
    assert 0.9 * TOPIC_WINDOW < accepted * 10_000 <= TOPIC_WINDOW + MAX_QUEUED


def test_every_publish_that_returns_while_the_block_ends_is_delivered(address):
    def flood(topic):
        count = 0
        with suppress(pubsub_udp.Closed):
            while True:
                client.publish(topic, b"")
                if (count := count + 1) == 100:
                    started.release()
        return count

    started = threading.Semaphore(0)
    with blocking.connect(address) as reader, ThreadPoolExecutor(3) as pool:
        with flooding(address) as client:
            counts = pool.map(flood, "abc")
            assert all(started.acquire(timeout=PATIENCE) for _ in "abc")
        published = {row["name"]: row["published"] for row in reader.status()["topics"]}
        assert list(counts) == [published[topic] for topic in "abc"]


@pytest.mark.both_forms
def test_threads_that_share_a_subscription_get_each_message_once_and_in_order(address):
    def take(_):
        return [subscription.receive(PATIENCE).index for _ in range(5000)]

    with (
        blocking.connect(address) as client,
        client.subscribe("t") as subscription,
        ThreadPoolExecutor(4) as pool,
    ):
        shares = pool.map(take, range(4))
        for number in range(20_000):
            client.publish("t", b"", {"n": number}, ttl=1000)
        shares = list(shares)
    assert all(each == sorted(each) for each in shares)
    assert sorted(itertools.chain(*shares)) == list(range(1, 20_001))


def test_a_message_that_is_queued_after_the_last_drain_goes_back_to_its_thread(address):
    with flooding(address) as client:
        queue, loop_thread = client._queue, client._loop_thread
        loop_thread.call_sync(queue.close)
        queue._messages.append(("t", b"of a thread that has yet to see the end", b"", PLAIN, 0.0))
        loop_thread.call_sync(queue.drain)
        assert not queue.put("t", b"late", None, None) and len(queue._messages) == 1


def test_messages_that_are_queued_while_their_topic_fails_fail_with_it(cli):
    def fail_with_a_message_queued():
        publisher = client._client._publisher
        assert pool.submit(client._queue.put, "t", b"queued", {"n": 1}, None).result()
        publisher.publish("t", b"sent", None, 0.0)
        publisher.fail(publisher._streams["t"], "it was refused", 0.0)

    with flooding(cli.broker().address) as client, ThreadPoolExecutor(1) as pool:
        client.flush()
        client._loop_thread.call_sync(fail_with_a_message_queued)
        with pytest.raises(pubsub_udp.Unconfirmed, match="it was refused") as failure:
            client.publish("t", b"next")
        assert failure.value.messages == [("t", b"sent", {}), ("t", b"queued", {"n": 1})]


INTERRUPTED_READER = """
import signal, sys
from pubsub_udp import blocking

def interrupt(number, frame):
    if len(indices) == COUNT:
        return
    if frame.f_globals is not globals():  # The script's own lines would lose a message by themselves.
        raise KeyboardInterrupt
    signal.setitimer(signal.ITIMER_REAL, 0.0001)

def read(until_interrupted):
    global interrupts
    with blocking.connect(sys.argv[1]) as client, client.subscribe("t", **options) as subscription:
        while len(indices) < COUNT:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.003)
                for message in subscription:
                    indices.append(message.index)
                    if len(indices) == COUNT:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                        return
            except KeyboardInterrupt:
                interrupts += 1
                if until_interrupted and interrupts % 5 == 0:
                    return

signal.signal(signal.SIGALRM, interrupt)
indices, interrupts, COUNT, is_durable = [], 0, int(sys.argv[2]), sys.argv[3] == "True"
options = {"durable": "d"} if is_durable else {"history": COUNT}
while len(indices) < COUNT:
    read(is_durable)
print(indices == list(range(1, COUNT + 1)), interrupts > 0)
"""


@pytest.mark.parametrize(("count", "is_durable"), [(20_000, False), (200, True)])
def test_ctrl_c_in_a_receive_loses_no_message(cli, tmp_path, count, is_durable):
    address = cli.broker("--store", str(tmp_path / "store"), "--history", str(count)).address
    with blocking.connect(address) as client:
        client.subscribe("t", durable="d").close()
        for number in range(count):
            client.publish("t", b"", {"n": number})
    command = [sys.executable, "-c", INTERRUPTED_READER, address, str(count), str(is_durable)]
    assert subprocess.check_output(command, timeout=PATIENCE) == b"True True\n"
