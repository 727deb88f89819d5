"""A request does not start after its caller has given up."""

import pytest

from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.control import COMMAND, DROP_TOPIC, EVICT, Code, Command
from pubsub_udp.wire.header import Kind
from tests.cluster.ring.rings import Ring
from tests.inspection import topics_of

IDLE = {"keepalive": 60}


class Scene:
    """A caller and a server, which send heartbeats so seldom that a short cut ends no connection."""

    def __init__(self, shape):
        if shape == "ring":
            self.network, ends = Ring(3), ("b0", "b1")
        else:
            self.network = Overlay([("b0", "b1"), ("b1", "b2")], peer_keepalive=60)
            ends = ("b0", "b2" if shape == "routed" else "b0")
        self.network.settle()
        self.caller = self.network.client("caller", ends[0], **IDLE)
        self.server = self.network.client("server", ends[1], **IDLE)
        self.server.outcome(self.server.node.server.offer("job", self.network.now))
        self.calls = self.server.node.server.offers["job"].calls
        self.ask(b"first")
        self.network.run_until(lambda: self.calls)
        self.calls.pop().reply(Code.OK, b"", self.network.now)
        self.network.run_for(1)

    def ask(self, argument, wait=NEVER, name="job"):
        return self.caller.node.command(name, argument, self.network.now, self.network.now + wait)

    def cut(self, host, cut=True):
        for other in {*self.network.brokers} - {host}:
            self.network.partition(host, other, cut)

    def heal_and_wait(self, host):
        self.cut(host, False)
        self.network.run_for(70)

    def assert_nothing_is_left(self):
        assert not self.calls
        for broker in self.network.brokers.values():
            assert not any(session.open_requests for session in broker.core.sessions.by_name.values())
            assert not any(server.calls.replies for server in broker.core.commands._servers.values())


PLACES = [(shape, host) for shape in ("one broker", "routed", "ring") for host in ("caller", "server")]
everywhere = pytest.mark.parametrize(("shape", "host"), [*PLACES, ("routed", "b1"), ("routed", "b2")])


@everywhere
def test_a_request_that_is_held_up_past_its_deadline_is_not_run(shape, host):
    scene = Scene(shape)
    scene.cut(host)
    scene.ask(b"late", wait=10)
    scene.network.run_for(11)
    scene.heal_and_wait(host)
    scene.assert_nothing_is_left()


@everywhere
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_request_that_is_cancelled_while_it_is_held_up_is_not_run(shape, host, size):
    scene = Scene(shape)
    scene.cut(host)
    pending = scene.ask(bytes(size))
    scene.network.run_for(2)
    scene.caller.node.requests.give_up(pending, scene.network.now)
    scene.network.run_for(2)
    scene.heal_and_wait(host)
    scene.assert_nothing_is_left()


@everywhere
def test_a_request_that_is_held_up_while_its_caller_waits_is_run(shape, host):
    scene = Scene(shape)
    scene.cut(host)
    scene.ask(b"slow", wait=100)
    scene.network.run_for(11)
    scene.heal_and_wait(host)
    (call,) = scene.calls
    assert (call.argument, call.deadline - scene.network.now) == (b"slow", pytest.approx(19, abs=0.1))


@pytest.mark.parametrize("shape", ["one broker", "routed", "ring"])
def test_a_request_to_an_idle_server_whose_address_has_changed_is_not_run_later(shape):
    scene = Scene(shape)
    scene.network.move(scene.server.host, ("server", 999))
    pending = scene.ask(b"late", wait=10)
    scene.network.run_for(70)
    assert pending.outcome.code == Code.FAILED
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("shape", ["one broker", "routed", "ring"])
def test_the_request_of_a_caller_that_has_left_is_not_run(shape):
    scene = Scene(shape)
    scene.cut("server")
    scene.ask(b"orphan")
    scene.network.run_for(1)
    scene.caller.close()
    scene.network.run_for(1)
    scene.heal_and_wait("server")
    scene.assert_nothing_is_left()


def test_a_request_that_failed_because_its_server_was_away_is_not_run_when_that_wakes():
    scene = Scene("one broker")
    scene.cut("server")
    scene.network.run_for(170)
    pending = scene.ask(b"failed")
    assert scene.caller.outcome(pending).code == Code.FAILED
    scene.heal_and_wait("server")
    assert not scene.calls


@pytest.mark.parametrize(("name", "subject"), [(DROP_TOPIC, b"t"), (EVICT, b"server")])
def test_a_command_for_the_broker_itself_is_not_run_late(name, subject):
    scene = Scene("routed")
    scene.caller.outcome(scene.caller.node.create_topic("t", scene.network.now))
    host = "b2" if name == EVICT else "caller"
    scene.cut(host)
    scene.ask(subject, wait=10, name=name)
    scene.network.run_for(11)
    scene.heal_and_wait(host)
    assert "t" in topics_of(scene.network.brokers["b0"])
    assert scene.server.node.failure is None


def test_a_request_of_the_first_release_has_no_deadline():
    scene = Scene("routed")
    body = COMMAND.encode(Command(99, "job", b"old"))
    assert body.endswith(b"old")
    scene.caller.node.pool.first.connection.send_control(Kind.COMMAND, body, scene.network.now)
    scene.network.run_for(100)
    assert [call.is_late(scene.network.now) for call in scene.calls] == [False]
