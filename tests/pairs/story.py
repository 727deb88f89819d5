"""One story is played for any set of features. Each adds its step, and changes what subscribers are owed."""

from collections import Counter
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import pytest

from pubsub_udp.broker.frontends.classic.frontend import NOT_IN_A_RING
from pubsub_udp.client.groups.options import GroupOptions
from pubsub_udp.errors import Unconfirmed
from pubsub_udp.runtime.since import seconds_before_now
from pubsub_udp.sim.mqtt_client import MqttMessage
from pubsub_udp.sim.sensors import Sensor
from pubsub_udp.wire.classic import fits_classic
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import is_windowed
from pubsub_udp.wire.header import RETRANSMISSION, Kind
from pubsub_udp.wire.mqtt.packets import SubscriptionOptions
from pubsub_udp.wire.mqtt.properties import Property
from pubsub_udp.wire.mqtt.reasons import Reason
from pubsub_udp.wire.sealing import TAG_SIZE, is_sealed, unseal
from tests.pairs.site import LARGE, TOPIC, Site
from tests.traffic import Wiretap, packets

DEAD_LETTERS = "dead"
TRIES = 3
ODD = {"attributes": {"odd": True}}  # The filter asks for this.


class Sent(NamedTuple):
    payload: bytes
    is_odd: bool = False
    is_addressed: bool = False
    is_stale: bool = False


class NoCipher:
    def decrypt(self, number, text, readable):
        return text[:-TAG_SIZE]


def headers_of(sent):
    """Return a datagram's packets. If it is sealed, only their headers make sense."""
    is_closed = is_windowed(sent.data) and is_sealed(sent.data)
    return packets(sent._replace(data=unseal(sent.data, NoCipher())) if is_closed else sent)


class Story(Site):
    """The publishers are clients of the broker `a`, and the subscribers of the farthest one.

    A refusal that ends the story is raised.
    """

    def __init__(self, shape, features, folder, **options):
        super().__init__(shape, features, **options)
        self.sent = []
        self.readers = []
        self.members = {"s": self.far} | ({"s2": "a"} if self.has("group") else {})  # with their brokers
        self.subscribers = {}
        self.rejections = Counter()  # how many more times a message with this payload gets a nak
        self.since = None
        self.sensor = Sensor(self, folder / "spool", partial(self.client, "p", "a"))

    def play(self):
        self.start_publisher()
        self.prepare_topics()
        past = self.publish_the_past()
        live_from = len(self.sent)
        self.subscribe()
        self.bystander = self.client("bystander", self.far).subscribe(TOPIC)
        bystanders = [self.bystander]
        if self.has("old client"):
            bystanders.append(self.client("old-s", self.far, capabilities=0).subscribe(TOPIC))
        self.classic_reader = self.admit_classic_subscriber() if self.has("classic") else None
        self.service = self.admit_mqtt_subscriber() if self.has("mqtt") else None
        self.publish_while_nothing_is_taken()
        if self.has("durable"):
            self.leave_and_return(len(past) if self.is_routed else 0)  # No log there has the history.
        for reader in self.readers[-len(self.members) :]:
            reader.appetite = float("inf")
        self.run_for(0.3)
        for feature, step in self.STEPS.items():
            if self.has(feature):
                step(self)
        self.run_for(0.3)
        if self.has("spool"):
            self.sensor.storage.close()

        live = self.sent[live_from:]
        self.check(past + self.matching(live))
        public = [each.payload for each in live if not each.is_addressed]
        for reader in bystanders:
            assert (reader.payloads, reader.gaps) == (public, [])
        if self.service:
            assert self.service.payloads == public
        if self.classic_reader:
            assert self.classic_reader.payloads == list(filter(fits_classic, public))

    # Publishing

    def start_publisher(self):
        if self.has("spool"):
            self.sensor.start()
        self.publisher = self.sensor.client if self.has("spool") else self.client("p", "a")

    def padded(self, text):
        return text.ljust(LARGE if self.has("large") else 0)

    def publish(self, count, size=0, flushes=True, **options):
        """Each goes in a batch of its own, and every other one matches the filter."""
        for _ in range(count):
            payload, is_odd = self.padded(b"%d" % len(self.sent)).ljust(size), len(self.sent) % 2 == 1
            self.publisher.publish(TOPIC, [payload], attributes={"odd": is_odd}, **options)
            self.run_for(0)
            if flushes:
                self.flush(self.publisher, within=2 if "to" in options else 0.5)  # A new ring waits for it.
            self.sent.append(Sent(payload, is_odd, "to" in options, options.get("ttl", 60) < 1))

    def publish_from(self, client, payload):
        """Publish a message that matches the filter."""
        client.publish(TOPIC, [payload], **ODD)
        self.flush(client, within=10)
        self.sent.append(Sent(payload, is_odd=True))

    def advertise(self, client, strength):
        assert (
            client.outcome(client.node.advertiser.advertise(TOPIC, None, strength, self.now)).code == Code.OK
        )

    def prepare_topics(self):
        publisher = self.publisher
        if self.has("strict"):
            publisher.publish(TOPIC, [b"too early"], attributes={"odd": False})
            self.run_for(0.1)
            with pytest.raises(Unconfirmed, match="does not exist; create it first"):
                self.flush_with_a_mark()
        for topic in (TOPIC, "t/a/below", DEAD_LETTERS) if self.has("strict") or self.has("history") else ():
            pending = publisher.node.create_topic(topic, self.now, history=4 * self.has("history"))
            assert publisher.outcome(pending).code == Code.OK
        if self.has("strict") and self.has("spool"):  # It has kept the message, and a flush asks again.
            assert publisher.node.publisher.spooled == 1
            self.flush_with_a_mark()
        if self.has("strength"):
            self.rival = self.client("rival", self.far)
            self.advertise(publisher, 9)
            self.advertise(self.rival, 1)

    def flush_with_a_mark(self):
        publisher = self.publisher.node.publisher
        self.run_until(partial(publisher.reached, publisher.mark()))

    def publish_the_past(self):
        """Return what a new subscription is owed of it."""
        self.publish(2, retain=self.has("retained"))
        if self.has("since"):
            self.run_for(1)
            self.since = self.now - 0.5
        if self.has("strength"):
            self.rival.publish(TOPIC, [b"weak, for the past"], **ODD)
        self.publish(4, retain=self.has("retained"))
        count = 2 if self.has("history") else 1 if self.has("retained") else 0
        if self.has("since"):
            return self.matching(self.sent[2:])
        return self.matching(self.sent)[-count:] if count else []

    def publish_while_nothing_is_taken(self):
        self.publish(2)
        if self.has("ttl"):
            self.publish(2, ttl=0.1)
            self.publish(2, ttl=60)
            self.run_for(0.2)
        if self.has("recipient"):
            self.publish(2, to="s")
        if self.has("drop"):
            for client in self.subscribers.values():
                client.host.suspended = True
            self.publish(20, size=4000)  # This is more than may be under way to them.
            for client in self.subscribers.values():
                client.host.suspended = False

    # Subscribing

    def subscribe(self):
        history = 2 * self.has("history")
        manual = {"ack": "manual", "dead_letter": DEAD_LETTERS, "max_deliveries": TRIES}
        options = GroupOptions("g" if self.has("group") else None, **(manual if self.has("manual") else {}))
        for name, broker in self.members.items():
            client = self.subscribers[name] = self.client(name, broker)
            reader = client.subscribe(
                "t/+" if self.has("pattern") else TOPIC,
                where="odd = true" if self.has("filter") else None,
                history=history,
                durable="d" if self.has("durable") else None,
                overflow="drop" if self.has("drop") else "wait",
                retained=self.has("retained"),
                since=self.since and seconds_before_now(timedelta(seconds=self.now - self.since), history),
                group_options=options,
                wait=False,
            )
            reader.appetite = 0
            if self.has("manual"):
                self.acknowledge_by_hand(client, reader)
            self.run_until(lambda reader=reader: reader.is_answered)
            if reader.subscribed.failure:
                raise reader.subscribed.failure
            self.readers.append(reader)

    def acknowledge_by_hand(self, client, reader):
        take_turn, settled = client.host.before_poll, 0

        def take_turn_and_settle():
            nonlocal settled
            take_turn()
            for message in reader.messages[settled:]:
                self.rejections[message.payload] -= 1
                message.nak() if self.rejections[message.payload] >= 0 else message.ack()
            settled = len(reader.messages)

        client.host.before_poll = take_turn_and_settle

    def leave_and_return(self, count):
        self.readers[0].appetite = max(1, count)
        self.run_for(0.2)
        for client in self.subscribers.values():
            client.close()
        self.publish(2)
        self.subscribe()

    def admit_classic_subscriber(self):
        client = self.classic("classic-s", self.far)
        reader = client.subscribe(TOPIC, wait=not self.has("keys"))
        if self.has("keys"):
            self.run_for(0.1)
            assert not reader.is_answered and "has the classic dialect off" in client.node.why_silent()
        elif self.is_ring:
            assert NOT_IN_A_RING.decode() in str(reader.subscribed.failure)
            assert client.outcome(client.node.create_topic("new", self.now)).body == NOT_IN_A_RING
        else:
            return reader
        self.kill(client.host)
        return None

    def admit_mqtt_subscriber(self):
        client = self.mqtt("service", self.far)
        if self.is_ring and self.has("old broker"):  # That member could not keep the session.
            assert client.responses[0].code == Reason.SERVER_UNAVAILABLE
            assert "older release" in client.responses[0].properties[Property.REASON_STRING]
            return None
        client.subscribe(TOPIC, SubscriptionOptions(2, retain_handling=2))
        self.run_until(lambda: len(client.responses) == 2)
        return client

    # These steps come once the subscribers take all that they get.

    def publish_beside_the_pattern(self):
        self.publisher.publish("t/a/below", [b"not matched"], **ODD)
        self.flush(self.publisher)

    def publish_from_the_weaker_rival(self):
        self.rival.publish(TOPIC, [b"weak"], **ODD)
        self.flush(self.rival)

    def publish_in_the_classic_dialect(self):
        if self.classic_reader:
            client = self.classic("classic-p", "a")
            client.publish(TOPIC, [b"classic"])
            self.flush(client)
            self.sent.append(Sent(b"classic"))

    def publish_by_mqtt(self):
        if self.service:
            device = self.mqtt("device", "a")
            device.publish(MqttMessage(TOPIC, self.padded(b"mqtt"), 2))
            self.run_until(lambda: device.is_flushed)
            self.sent.append(Sent(self.padded(b"mqtt")))

    def publish_from_an_old_client(self):
        self.publish_from(self.client("old-p", "a", capabilities=0), self.padded(b"old"))

    def share_the_work(self):
        before = [len(reader.messages) for reader in self.readers[-2:]]
        self.publish(12)
        self.run_for(0.1)
        assert all(
            len(reader.messages) > count for reader, count in zip(self.readers[-2:], before, strict=True)
        )

    def reject_one_once_and_one_always(self):
        letters = self.client("undertaker", "a").subscribe(DEAD_LETTERS)
        retried, poison = self.padded(b"retried"), self.padded(b"poison")
        self.rejections.update({retried: 1, poison: TRIES})
        self.publish_from(self.publisher, retried)
        self.publish_from(self.publisher, poison)
        self.run_until(lambda: letters.messages)
        assert letters.payloads == [poison]
        for payload, times in ((retried, 2), (poison, TRIES)):
            counts = [each.deliveries for each in self.taken() if each.payload == payload]
            assert sorted(counts) == list(range(1, times + 1))

    def lose_a_datagram_on_each_hop(self):
        """Where both ends of the hop can repair, lose every resend too."""
        hops, old = set(), {*self.capabilities, "old-s", "classic-s"}

        def lose(sent):
            hop, found = (sent.source[0], sent.destination[0]), headers_of(sent)
            if hop not in hops and any(each.kind == Kind.PUBLICATION for each in found):
                hops.add(hop)
                return True
            return old.isdisjoint(hop) and any(each.flags & RETRANSMISSION for each in found)

        Wiretap(self, lose)
        self.publish_from(self.publisher, payload := self.padded(b"repaired")[:3000])  # Bulk gets none.
        self.run_until(lambda: any(each.payload == payload for each in self.taken()), within=1)
        self.intercept = None
        assert {source for source, _ in hops} > {"p"} and {sink for _, sink in hops} & set(self.members)

    def stay_quiet(self):
        self.run_for(5)
        tap, logged = Wiretap(self), len(self.log.lines)
        self.run_for(130)  # A connection that is given up by mistake is dialled again within this time.
        self.intercept = None
        hops = Counter((each.source[0], each.destination[0]) for each in tap)
        assert max(count for (source, _), count in hops.items() if source in ("p", "bystander", "s")) <= 6
        assert not [line for line in self.log.lines[logged:] if "lost the connection" in line]
        self.publish(2)

    def restart_while_offline(self):
        self.cut_off("p")
        self.publish(2, flushes=False)
        self.sensor.reboot()
        self.start_publisher()
        self.publish(2, flushes=False)
        self.run_for(0.1)
        assert self.sensor.publisher.spooled == 4
        self.cut_off("p", False)
        if self.has("strength"):
            self.advertise(self.publisher, 9)
        self.flush(self.publisher, within=10)

    def request(self):
        subscriber = self.subscribers["s"]
        server = subscriber.node.server
        subscriber.outcome(server.offer("shout", self.now))
        pending = self.publisher.node.command("shout", self.padded(b"hello"), self.now)
        self.run_until(lambda: server.offers["shout"].calls)
        call = server.offers["shout"].calls.popleft()
        call.reply(Code.OK, call.argument.upper(), self.now)
        assert self.publisher.outcome(pending).body == self.padded(b"HELLO")

    def die_with_a_will(self):
        self.publisher.outcome(self.publisher.node.leave_will(TOPIC, self.padded(b"will"), self.now))
        self.kill(self.publisher.host)
        self.sent.append(Sent(self.padded(b"will")))
        self.run_until(lambda: self.bystander.payloads[-1] == self.padded(b"will"), within=200)

    STEPS = {  # noqa: RUF012
        "spool": restart_while_offline,
        "pattern": publish_beside_the_pattern,
        "strength": publish_from_the_weaker_rival,
        "group": share_the_work,
        "repair": lose_a_datagram_on_each_hop,
        "metered": stay_quiet,
        "classic": publish_in_the_classic_dialect,
        "mqtt": publish_by_mqtt,
        "old client": publish_from_an_old_client,
        "manual": reject_one_once_and_one_always,
        "request": request,
        "will": die_with_a_will,
    }

    # Checking

    def matching(self, messages):
        return [each for each in messages if each.is_odd or not self.has("filter")]

    def taken(self):
        return [message for reader in self.readers for message in reader.messages]

    def check(self, owed):
        fresh = [each.payload for each in owed if not each.is_stale]
        got = [each.payload for each in self.taken()]
        if self.has("manual"):  # Its step has counted the deliveries of what it rejects.
            rejected = self.padded(b"retried"), self.padded(b"poison")
            got = [
                each.payload for each in self.taken() if each.deliveries == 1 or each.payload not in rejected
            ]
        if self.has("group"):  # Its members work at the same time.
            got.sort(key=fresh.index)
        gaps = [gap for reader in self.readers for gap in reader.gaps]
        reasons = {gap.reason for gap in gaps} - {"ttl expired"}
        is_shared = self.has("group") or self.has("manual")
        if self.has("drop") and not (
            self.has("durable") or (is_shared and self.has_log)
        ):  # It waits in the log.
            assert got == [each for each in fresh if each in got] and got[-1] == fresh[-1]
            assert reasons == {"overflow"}
        else:
            assert (got, reasons) == (fresh, set())
        told = self.readers if is_shared else self.readers[-1:]  # Only a group acknowledges its gaps.
        assert sum(reader.missed for reader in told) == len(owed) - len(got)
