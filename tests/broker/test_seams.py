"""The core works for any front end. These tests use it alone, with no transport and no dialect."""

from logging import getLogger
from random import Random
from types import SimpleNamespace

import pytest

from pubsub_udp.broker.batch import Batch
from pubsub_udp.broker.context import Context
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.keys import Key, Keyring
from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.broker.receipt import Receipt
from pubsub_udp.broker.requests import submit
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.settings import BrokerSettings
from pubsub_udp.broker.topics import Topics
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.wire.batch import Contents, decode_batch
from pubsub_udp.wire.control import Code, Consumed, ConsumedOffset, GapNotice, GapReason, Overflow, Subscribe


def make_core(**settings):
    context = Context(BrokerSettings(**settings), Random(0), getLogger())
    topics = Topics(context)
    return BrokerCore(context, topics, MessageLog(context, topics, None, has_peers=False))


class Client:
    def __init__(self, core, name, key=None):
        self.core, self.session = core, Session(name, 1, self, key)
        self.queues, self.confirmed = {}, []

    def offer(self, queue):
        self.queues[queue] = None

    def withdraw(self, queue, now):
        del self.queues[queue]

    def is_responsive(self, now):
        return True

    def has_made_room(self, queues):
        return False

    def subscribe(self, pattern, **options):
        outcomes, request = [], Subscribe(1, 1, [pattern], **options)
        submit(self.core, self.session, request, lambda outcome, _: outcomes.append(outcome), 0)
        return outcomes[0].code

    def publish(self, topic, index, payload=b"x"):
        batch = Batch.of_one(7, index, self.session.name, Contents([payload]), 0)
        receipt = Receipt(lambda _: self.confirmed.append((index, receipt.code)))
        code, _ = self.core.publishing.publish(self.session, topic, batch, receipt, 0)
        receipt.release(0, code)
        return code

    def take(self, acknowledges=True):
        items = []
        for queue in self.queues:
            while item := queue.take(0):
                items += [item] if isinstance(item, GapNotice) else decode_batch(item.body)[1].payloads
                if acknowledges:
                    queue.acknowledge(0)
        return items


@pytest.fixture
def core():
    return make_core(queue_bytes=1500)


def test_a_message_reaches_a_sink_once_although_it_is_published_twice(core):
    publisher, subscriber = Client(core, "p"), Client(core, "s")
    assert subscriber.subscribe("a/+") == Code.OK
    publisher.publish("a/b", 1, b"once")
    publisher.publish("a/b", 1, b"once")
    assert subscriber.take() == [b"once"] and publisher.confirmed == [(1, Code.OK)] * 2


def test_what_a_sink_has_not_acknowledged_goes_to_the_next_sink(core):
    publisher, first, second = Client(core, "p"), Client(core, "s"), Client(core, "s")
    first.subscribe("t")
    publisher.publish("t", 1, b"1")
    first.take()
    publisher.publish("t", 2, b"2")
    first.take(acknowledges=False)
    core.sessions.disconnect(first.session, 0)
    second.session, first.session.sink = first.session, second
    second.subscribe("t")
    assert not first.queues and second.take() == [b"2"]


def test_a_full_queue_holds_the_receipt_until_the_sink_acknowledges(core):
    publisher, subscriber = Client(core, "p"), Client(core, "s")
    subscriber.subscribe("t")
    for index in (1, 2, 3):
        publisher.publish("t", index)
    assert [index for index, _ in publisher.confirmed] == [1, 2]
    assert len(subscriber.take()) == 3 and publisher.confirmed[2] == (3, Code.OK)


def test_a_subscription_that_may_drop_gets_a_gap_through_its_sink(core):
    publisher, subscriber = Client(core, "p"), Client(core, "s")
    subscriber.subscribe("t", overflow=Overflow.DROP)
    for index in (1, 2, 3):
        publisher.publish("t", index, b"%d" % index)
    gap, *payloads = subscriber.take()
    assert (gap.reason, gap.missed, payloads) == (GapReason.OVERFLOW, 1, [b"2", b"3"])


def test_the_core_checks_names_and_rights_whatever_the_front_end_does(core):
    Client(core, "owner").publish("secret", 1)
    client = Client(core, "c", Key(name="k", secret=bytes(32), publish=("open/#",)))
    codes = [client.publish(topic, 2) for topic in ("secret", "open/+", "$trace", "open/a")]
    assert codes == [Code.DENIED, Code.INVALID, Code.INVALID, Code.OK]
    assert client.subscribe("secret") == Code.DENIED


def test_a_broker_that_is_stopping_takes_nothing(core):
    core.context.is_accepting = False
    assert Client(core, "p").publish("t", 1) == Code.SHUTTING_DOWN


def test_a_released_session_leaves_nothing_in_the_core(core):
    client = Client(core, "c")
    client.subscribe("t")
    client.publish("t", 1)
    core.sessions.release(client.session, 0)
    assert not client.queues and not list(core.subscriptions) and not core.subscriptions.backlog.total
    assert not core.topics.advertisements.by_session and not core.subscriptions.pattern_counts


def test_a_broker_with_keys_refuses_a_session_without_one(core):
    key = Key(name="k", secret=bytes(32), publish=("#",))
    core.sessions.set_keys(Keyring([key]), 0)
    assert Client(core, "owner", key).publish("t", 1) == Code.OK
    stranger = Client(core, "stranger")
    assert stranger.publish("t", 2) == stranger.subscribe("#") == Code.KEY_NEEDED
    assert core.sessions.connect(stranger.session, SimpleNamespace(address="h:1"), 0) == Code.KEY_NEEDED


def test_a_ring_refuses_a_subscriber_that_cannot_follow_its_view():
    ring = Overlay([("b", "a")], routing="ring")
    ring.settle()
    node = ring.brokers["a"]
    assert Client(node.core, "s").subscribe("t/#", epoch=node.cluster.epoch) == Code.UNSUPPORTED


def test_a_durable_subscription_of_a_sink_goes_on_from_its_commit_after_a_restart():
    world = Overlay([], stores=True)
    outcomes = []

    def ask(client, request):
        submit(
            client.core, client.session, request, lambda outcome, _: outcomes.append(outcome.code), world.now
        )
        world.run_for(1)

    durable = Subscribe(1, 1, ["t"], durable="d")
    first = Client(world.start_broker("b").core, "s")
    ask(first, durable)
    publisher = world.client("p", "b")
    for payload in (b"1", b"2"):
        publisher.publish("t", [payload])
        world.run_for(1)
    batch = next(iter(first.queues)).take(world.now)
    ask(first, Consumed(2, 0, "d", [ConsumedOffset("t", batch.log_id, batch.offset + batch.head.messages)]))
    rival = world.client("rival", "b").subscribe("t", durable="d")
    assert "in use by 's'" in str(rival.subscribed.failure)
    world.kill_broker("b")
    second = Client(world.start_broker("b").core, "s")
    world.run_for(1)
    ask(second, durable)
    assert outcomes == [Code.OK] * 3 and second.take() == [b"2"]
