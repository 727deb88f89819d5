from collections import Counter

import pytest

from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.control import Code
from tests.inspection import topics_of
from tests.traffic import numbered, publish_steadily


class Server:
    def __init__(self, world, name, command="disk.free"):
        self.client, self.ran, self.answers = world.client(name), [], True
        self.client.outcome(self.client.node.server.offer(command, world.now))
        offer = self.client.node.server.offers[command]

        def work():
            while offer.calls:
                call = offer.calls.popleft()
                self.ran.append(call.argument)
                if self.answers:
                    call.reply(Code.OK, name.encode() + b" " + call.argument, world.now)

        self.client.host.before_poll = work


def ask(world, caller, body=b""):
    return caller.node.command("disk.free", body, world.now)


def test_requests_are_shared_among_servers_and_each_reply_goes_to_its_caller():
    world = World(0, Faults(delay=0.002, loss=0.1, duplicate=0.2, reorder=0.1))
    servers = [Server(world, name) for name in "abc"]
    callers = [world.client(name) for name in "xy"]
    asked = {body: ask(world, callers[int(body) % 2], body) for body in numbered(90)}
    world.run_until(lambda: all(pending.outcome for pending in asked.values()))
    assert all(pending.outcome.body[2:] == body for body, pending in asked.items())
    assert sorted((body for server in servers for body in server.ran), key=int) == numbered(90)
    assert min(len(server.ran) for server in servers) >= 20
    assert world.broker.status(world.now)["routes"][0]["hordes"] == ["disk"]


def test_a_busy_server_is_passed_over():
    world = World()
    stuck, _, caller = Server(world, "stuck"), Server(world, "free"), world.client("x")
    stuck.answers = False
    ask(world, caller)
    assert {caller.outcome(ask(world, caller)).body for _ in range(10)} == {b"free "}


def test_without_a_live_server_the_error_comes_at_once():
    world = World()
    caller, withdrawn, silent = world.client("x"), Server(world, "a"), Server(world, "b")
    withdrawn.client.node.server.withdraw("disk.free", world.now)
    silent.client.host.suspended = True
    world.run_for(3.1)
    started = world.now
    assert caller.outcome(ask(world, caller)).code == Code.NO_SERVER
    assert world.now - started == pytest.approx(0.001)
    silent.client.host.suspended = False
    world.run_for(0.1)
    assert caller.outcome(ask(world, caller)).body == b"b "


@pytest.mark.parametrize("fault", ["server dies", "server exits", "broker restarts", "caller is cut off"])
def test_a_request_in_doubt_fails_and_is_not_run_again(fault):
    world = World()
    first, spare, caller = Server(world, "a"), Server(world, "b"), world.client("x")
    first.answers = False
    pending = ask(world, caller, b"once")
    world.run_for(0.1)
    {
        "server dies": lambda: world.kill(first.client.host),
        "server exits": first.client.close,
        "broker restarts": world.start_broker,
        "caller is cut off": lambda: world.partition("x", "broker"),
    }[fault]()
    world.run_for(4)
    assert (pending.outcome.code, "may have run" in pending.outcome.text) == (Code.FAILED, True)
    world.partition("x", "broker", cut=False)
    world.run_for(5)
    assert (first.ran, spare.ran) == ([b"once"], [])
    first.answers = True
    assert caller.outcome(ask(world, caller)).code == Code.OK


def test_a_request_made_during_an_outage_is_sent_once_after_it():
    world = World()
    server, caller = Server(world, "a"), world.client("x")
    world.partition("x", "broker")
    world.run_for(5)
    pending = ask(world, caller, b"later")
    world.run_for(5)
    world.partition("x", "broker", cut=False)
    assert (caller.outcome(pending).body, server.ran) == (b"a later", [b"later"])


@pytest.mark.parametrize("topics", [("t", "t"), ("a", "b")])
@pytest.mark.parametrize(("nice", "ratio"), [((0, 0), 1), ((0, 10), 2.6), ((-20, 19), 41)])
def test_on_a_full_link_nice_sets_the_shares_and_starves_nobody(topics, nice, ratio):
    world = World()
    reader = world.client("s").subscribe("#")
    world.link("broker", "s").faults = Faults(delay=0.005, bandwidth=4e6, queue_time=0.02)
    for name, topic, value in zip(("urgent", "humble"), topics, nice, strict=True):
        publish_steadily(world, world.client(name, nice=value), topic, numbered(4000, 1000), 0.0005)
    world.run_for(6)
    counts = Counter(message.publisher for message in reader.messages)
    assert counts["urgent"] / counts["humble"] == pytest.approx(ratio, rel=0.3)
    for name, count in counts.items():
        assert [m.payload for m in reader.messages if m.publisher == name] == numbered(count, 1000)


def test_an_urgent_message_passes_the_queue_of_its_own_topic():
    world = World()
    reader = world.client("s").subscribe("t")
    world.link("broker", "s").faults = Faults(delay=0.005, bandwidth=4e6, queue_time=0.02)
    world.client("bulk", nice=10).publish("t", numbered(5000, 1000))
    urgent = world.client("urgent", nice=-10)
    world.run_for(2)
    urgent.publish("t", [b"alarm"])
    world.run_until(lambda: reader.payloads[-1] == b"alarm", 0.2)


def test_nice_also_shares_a_bottleneck_between_connections():
    world = World(0, Faults(delay=0.01, bandwidth=4e6, queue_time=0.1))
    for port, (name, value) in enumerate((("humble", 10), ("urgent", -10))):
        world.client(name, address=("site", port), nice=value).publish(name, [bytes(1000)] * 20_000)
    world.run_for(20)
    published = {name: row["published"] for name, row in topics_of(world.broker).items()}
    assert published["urgent"] > 2 * published["humble"] > 1000
