"""Real processes play every pair of features: the verbs, the asyncio client, paho and the first release.

Each story has several publishers and several subscribers, and every subscriber is owed what each publisher
has sent. So a message meets the features of its publisher, of the brokers, and of its subscriber.
"""

import asyncio
import json
from contextlib import ExitStack
from datetime import timedelta
from itertools import product

import pytest

from pubsub_udp import aio, blocking, compiled
from tests.cluster.tree.graphs import MODELS
from tests.keys import MASTER
from tests.pairs.covering import pairs_of
from tests.processes import PATIENCE, Commands, free_address, wait_for
from tests.released.test_released_nodes import released_package  # noqa: F401
from tests.runtime.mqtt.clients import Paho
from tests.runtime.test_key_files import saved

ROUTINGS = [*MODELS, "ring"]
FEATURES = [
    *("repair", "metered", "spool", "group", "manual", "since", "mqtt", "keys", "store", "old", "asyncio"),
    *("compiled", "plain"),
]
# A client is a verb in the form that the tests run in, unless one of its features says otherwise.
PUBLISHERS = [
    {"spool", "repair", "metered", "plain"},
    {"spool", "asyncio"},
    {"mqtt"},
    {"old"},
]
# The members of the group join in this order, after all is published.
SUBSCRIBERS = [
    {"group", "since", "manual", "repair", "metered", "asyncio"},
    {"group", "since", "compiled"},
    {"group", "mqtt"},
    {"mqtt"},
    {"old"},
]
BROKERS = [{"keys", "store", "compiled"}, {"keys", "store", "plain", "repair", "metered"}]
LINK_OPTIONS = {"repair": ("repair", "max"), "metered": ("link", "metered")}
SIZES = [20, 20, 500, 9000]  # Repair copies the smallest and covers the others, of which the last is cut.
PATTERN = "t/#"


def test_every_pair_is_played():
    paths = [publisher | subscriber for publisher, subscriber in product(PUBLISHERS, SUBSCRIBERS)]
    paths = [path.union(*BROKERS) for path in paths]
    assert set().union(*map(pairs_of, paths)) == pairs_of(FEATURES)


def link_options(features):
    return dict(option for feature, option in LINK_OPTIONS.items() if feature in features)


def link_flags(features):
    return [f"--{name}={value}" for name, value in link_options(features).items()]


class Site:
    """Publishers use the first broker across a lossy relay, and subscribers the last."""

    def __init__(self, stack, folder, released):
        self.stack, self.folder = stack, folder
        self.key_file = saved(folder / "master.key", MASTER)
        self.verbs = {}
        for kind in ("old", "plain", "compiled"):
            (folder / kind).mkdir()
            self.verbs[kind] = Commands(stack, folder / kind)
            self.verbs[kind].environment["PUBSUB_UDP_KEY_FILE"] = str(self.key_file)
        self.verbs["plain"].environment[compiled.FORM_VARIABLE] = "plain"
        self.verbs["old"].command = [Commands.command[0], "-P", "-m", "pubsub_udp"]
        self.verbs["old"].environment["PYTHONPATH"] = str(released)

    def cli(self, features):
        return self.verbs[next((each for each in ("old", "plain") if each in features), "compiled")]

    def start_brokers(self, routing):
        """In a routed network, one of the first release stands between the two. In a ring it could not."""
        brokers = []
        for name, features in zip("abc", [BROKERS[0], {"keys", "old"}, BROKERS[1]], strict=True):
            if "old" in features and routing == "ring":
                continue
            flags = [f"--name={name}", f"--routing={routing}", *link_flags(features)]
            flags += [f"--peer={each.address}" for each in brokers[-1:]]
            flags += [f"--key-file={self.key_file}"] * ("keys" in features)
            flags += [f"--store={self.folder / name}"] * ("store" in features)
            flags += ["--keep=1h", "--mqtt=127.0.0.1:0"] * ("old" not in features)
            brokers.append(self.cli(features).broker(*flags))
        self.first, self.last = brokers[0], brokers[-1]
        self.owners = len(brokers) if routing == "ring" else 1  # So many brokers share out the topics.
        self.relay = self.cli(()).relay(self.first.address, "--loss=10", "--delay=5", "--seed=1")
        for broker, features in zip((self.first, self.last), BROKERS, strict=True):
            with blocking.connect(broker.address, key_file=self.key_file) as client:
                wait_for(lambda: is_whole(client.status(), len(brokers)), "the links")
                assert client.status()["compiled"] == (compiled.is_in_use() and "compiled" in features)

    def paho(self, broker):
        return Paho(broker.said("MQTT at mqtt://"), login=(MASTER.name, MASTER.mqtt_password))

    def connect(self, address, features, **options):
        return aio.connect(
            address, key_file=self.key_file, timeout=PATIENCE, **link_options(features), **options
        )

    def publish(self, topic, features):
        """Return the messages. A spool takes the first half in a run that finds no broker."""
        payloads = [f"{topic} {number}".ljust(size, ".").encode() for number, size in enumerate(SIZES)]
        if "spool" in features:
            self.send(topic, payloads[:2], features, free_address())
        self.send(topic, payloads[2 * ("spool" in features) :], features, self.relay.address)
        return payloads

    def send(self, topic, payloads, features, address):
        spool = self.folder / topic if "spool" in features else None

        async def send_on_asyncio():
            async with self.connect(address, features, spool=spool) as client:
                for payload in payloads:
                    await client.publish(topic, payload)
                if address == self.relay.address:
                    await client.flush()

        if "asyncio" in features:
            asyncio.run(send_on_asyncio())
        elif "mqtt" in features:
            with self.paho(self.first) as client:
                for payload in payloads:
                    client.publish(topic, payload)
        else:
            flags = ["-b", address, f"--timeout={PATIENCE}", *link_flags(features)]
            flags += [f"--spool={spool}"] if spool else []
            result = self.cli(features).run("pub", topic, "-l", *flags, input=b"\n".join(payloads))
            assert result.returncode == 0, result.stderr

    def subscribe(self, features, count):
        """Subscribe, and return a function that waits for so many payloads and then leaves."""
        pattern = f"$share/g/{PATTERN}" if "group" in features else PATTERN
        if "mqtt" in features:
            client = self.stack.enter_context(self.paho(self.last))
            assert not client.subscribe(pattern).is_failure

            def receive():
                with client:
                    return [client.receive().payload for _ in range(count)]

            return receive
        flags = ["-b", self.last.address, "--json", f"--count={count}", *link_flags(features)]
        running = self.cli(features).sub(pattern, *flags, *["--since=1h"] * ("since" in features))

        def read():
            assert running.wait() == 0, running.log
            return [json.loads(line)["payload"].encode() for line in running.output.splitlines()]

        return read

    async def share(self, members, count):
        """The first member holds a message of each owner while the others take the rest, and rejects it."""
        first, second, third = members
        gaps, since = [], timedelta(hours=1) if "since" in first else None
        ack = "manual" if "manual" in first else "auto"
        async with asyncio.timeout(PATIENCE), self.connect(self.last.address, first) as client:
            jobs = await client.subscribe(
                PATTERN,
                group="g",
                since=since,
                ack=ack,
                max_unacked=1,
                ack_timeout=PATIENCE,
                on_gap=gaps.append,
            )
            held = [await anext(jobs) for _ in range(self.owners)]
            done = await asyncio.to_thread(lambda: self.subscribe(second, 3)())
            done += await asyncio.to_thread(lambda: self.subscribe(third, count - 3 - len(held))())
            for message in held:
                message.nak()
                again = await anext(jobs)
                again.ack()
                assert (again.id, again.deliveries) == (message.id, 2)
        assert not gaps
        return done + [each.payload for each in held]


def is_whole(status, count):
    if ring := status.get("ring"):
        return len(ring["members"]) == count and ring["restored"] and not ring["problem"]
    return len(status["network"]["brokers"]) == count


@pytest.mark.xdist_group("released nodes")
@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_subscriber_gets_what_every_publisher_has_sent(routing, released_package, tmp_path):  # noqa: F811
    count = len(PUBLISHERS) * len(SIZES)
    with ExitStack() as stack:
        site = Site(stack, tmp_path, released_package)
        site.start_brokers(routing)
        live = [site.subscribe(each, count) for each in SUBSCRIBERS if "group" not in each]
        sent = [
            each
            for number, features in enumerate(PUBLISHERS)
            for each in site.publish(f"t/{number}", features)
        ]
        for receive in live:
            assert sorted(receive(), key=lambda payload: payload.split()[0]) == sent  # by topic alone
        members = [each for each in SUBSCRIBERS if "group" in each]
        assert sorted(asyncio.run(site.share(members, count))) == sent
