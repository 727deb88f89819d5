"""Stages incidents on the simulator, and keeps their truth beside the brokers' captures."""

from dataclasses import dataclass, replace
from math import exp, log
from random import Random
from statistics import median
from typing import NamedTuple

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.network import Intercepted
from pubsub_udp.sim.overlay import Overlay
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from tests.capture.building import EPOCH_NS, ip_packet, write_pcap
from tests.capture.taps import watch
from tests.keys import MASTER

CAUSES = ("loss", "queue", "outage", "distance", "slow subscriber", "broker stall")
TOPOLOGIES = {
    "one broker": [("a", "a")],
    "network": [("b", "a"), ("c", "b")],
    "ring": [("b", "a"), ("c", "a")],
}
# Bursts a second, messages in a burst, and their size.
TRAFFIC = {
    "sparse": (1, 1, 20),
    "light": (5, 1, 100),
    "steady": (25, 1, 500),
    "busy": (100, 1, 500),
    "flood": (50, 40, 200),
}
TICK = 0.02


@dataclass
class Incident:
    cause: str
    party: str | None  # a client, or None for a broker or a link between two
    start: float  # seconds after the first message
    length: float
    title: str = ""
    is_above_threshold: bool = True


class Capture(NamedTuple):
    title: str
    frames: dict  # by host
    addresses: dict  # by host
    incidents: list
    start_ns: int  # of the first message

    def files(self, folder, places=None):
        places = places or [host for host in self.frames if len(host) == 1]
        return [write_pcap(folder / f"{place}.pcap", self.packets(place)) for place in places]

    def packets(self, place):
        for time, *ends, data in sorted(self.frames[place], key=lambda frame: frame[0]):
            addressed = ((self.addresses[host], port) for host, port in ends)
            yield EPOCH_NS + round(time * 1e9), ip_packet(*addressed, data)

    def party(self, verdict):
        """Return the host that a verdict names. With sealing, it names an address."""
        name = verdict["client"]
        return {address: host for host, address in self.addresses.items()}.get(
            (name or "").split(":")[0], name
        )


class Stage:
    """Brokers are named by a letter. Each client's link has its own delay."""

    def __init__(
        self,
        delays,
        seed=0,
        topology="one broker",
        traffic="busy",
        seconds=16,
        is_sealed=False,
        is_tcpdump=False,
        routing="advertise",
        overflow="wait",
        jitter=0.0,
        loss=0.0,
        released=(),
        **settings,
    ):
        self.random, self.delays, self.seconds, self.incidents = Random(seed), delays, seconds, []
        self.title = f"{topology}, {traffic}{', sealed' * is_sealed}{', tcpdump' * is_tcpdump}"
        self.title += f", released {list(released)}" if released else ""
        self._traffic, self._is_tcpdump, self._arrivals = TRAFFIC[traffic], is_tcpdump, {}
        if topology != "one broker":
            settings["routing"] = "ring" if topology == "ring" else routing
        keys = Keyring([MASTER]) if is_sealed else None
        self.world = world = Overlay([], seed, Faults(delay=0.002), keys=keys, **settings)
        self.brokers = sorted({name for link in TOPOLOGIES[topology] for name in link})
        world.links = [link for link in TOPOLOGIES[topology] if link[0] != link[1]]
        self.addresses = {name: f"10.0.0.{n}" for n, name in enumerate([*self.brokers, *delays], 1)}
        world.on_arrival = lambda data: self._arrivals.setdefault(data, world.now)
        self.frames = {}
        for name in self.brokers:
            self.start_broker(name)
        world.settle()
        self._homes = {name: self.random.choice(self.brokers) for name in delays}
        self._is_ring, self.clients, self._connections = topology == "ring", {}, {}
        for name, delay in delays.items():
            for link in self.links(name, (False, True)):
                link.faults = Faults(delay=delay, jitter=delay * jitter, loss=loss)
            options = {"secret": MASTER.secret if is_sealed else None}
            options["capabilities"] = ALL_CAPABILITIES * (name not in released)
            self.clients[name] = world.client(name, self._homes[name], **options)
            self._tap(name, self.clients[name].host)
            self._note_connections(name)
        self.readers = {
            name: client.subscribe("stock", overflow=overflow)
            for name, client in self.clients.items()
            if name.startswith("sub")
        }
        world.run_for(2)
        self.start = world.now

    def start_broker(self, name):
        self.world.start_broker(name)
        self._tap(name, self.world.broker_hosts[name])

    def links(self, party, sides):
        """Return a client's one-way links, by from_listener. Two brokers' names stand for their link."""
        if party in self.delays:
            pairs = [(party, each) for each in (self.brokers if self._is_ring else [self._homes[party]])]
        else:
            pairs = [party]
        return [self.world.link(*(pair[::-1] if side else pair)) for pair in pairs for side in sides]

    def at(self, seconds, action):
        self.world.at(self.start + seconds, action)

    def loss(self, party, start, length, sides, share):
        incident, before = self._add("loss", party, start, length, f"{share:.0%} {sides}"), {}
        links = self._change(party, start, length, sides, loss=share)
        self.at(start, lambda: before.update({link: replace(link.counts) for link in links}))

        def judge():
            counts = [(link.counts, before[link]) for link in links]
            lost = [(a.dropped - b.dropped, a.received - b.received) for a, b in counts]
            incident.is_above_threshold = any(dropped >= max(10, 0.02 * sent) for dropped, sent in lost)

        self.at(start + length, judge)

    def queue(self, party, start, length, side, share=None, delay=None):
        """The link carries a `share` of what it was offered, or other traffic adds a `delay` to it."""
        incident = self._add("queue", party, start, length, f"{side}, share {share}, delay {delay}")
        incident.is_above_threshold = False
        for link in self.links(party, [side]):
            sizes = self._watch_delays(link, incident)
            base = link.faults

            def narrow(link=link, sizes=sizes, base=base):
                offered = 8 * sum(size + 28 for time, size in sizes if time > self.world.now - 2) / 2
                link.faults = replace(base, bandwidth=max(share * offered, 400), queue_time=3)

            if share:
                self.at(start, narrow)
            for step in range(1, 5) if delay else ():
                faults = replace(base, delay=base.delay + delay * step / 4)
                self.at(start + 0.1 * step, lambda link=link, faults=faults: setattr(link, "faults", faults))
            self.at(start + length, lambda link=link, base=base: setattr(link, "faults", base))

    def outage(self, party, start, length, sides=(False, True)):
        self._add("outage", party, start, length, str(sides))
        for link in self.links(party, sides):
            for seconds, is_cut in ((start, True), (start + length, False)):
                self.at(seconds, lambda link=link, is_cut=is_cut: setattr(link, "cut", is_cut))

    def freeze(self, party, start, length):
        """The link holds all datagrams back, and lets them go together, as a paused tunnel does."""
        begin, end = self.start + start, self.start + start + length
        self._add("outage", party, start, length, "frozen")
        for link in self.links(party, (False, True)):
            link.arrivals = lambda size, now, arrivals=link.arrivals: arrivals(
                size, end if begin <= now < end else now
            )

    def slow_subscriber(self, name, start, length, share):
        """It takes only this share of what is published."""
        incident, reader = (
            self._add("slow subscriber", name, start, length, f"{share:.2f}"),
            self.readers[name],
        )
        incident.is_above_threshold = False
        rate = self._traffic[0] * self._traffic[1] * (len(self.clients) - len(self.readers))

        def feed(appetite):
            reader.appetite = min(reader.appetite, 1) + appetite
            self.world.wake(self.clients[name].host)
            channels = (c for each in self._connections[name] for c in each.inbound._channels.values())
            incident.is_above_threshold |= any(each.credit.received >= each.credit.limit for each in channels)

        for step in range(round(length / TICK)):
            self.at(start + step * TICK, lambda: feed(share * rate * TICK))
        self.at(start + length, lambda: feed(float("inf")))

    def stall(self, name, start, length):
        """Suspend a broker's process, or a client's."""
        is_client = name in self.clients
        self._add("outage" if is_client else "broker stall", name, start, length, name)
        host = self.clients[name].host if is_client else self.world.broker_hosts[name]
        self.at(start, lambda: setattr(host, "suspended", True))
        self.at(start + length, lambda: (setattr(host, "suspended", False), self.world.wake(host)))

    def play(self, rest=3):
        """Publish throughout. The capture ends `rest` seconds later, with no connection closed."""
        bursts, count, size = self._traffic
        for name, client in self.clients.items():
            phase = self.random.random()
            for burst in range(round(self.seconds * bursts)) if name not in self.readers else ():
                self.at((burst + phase) / bursts, lambda c=client: c.publish("stock", [bytes(size)] * count))
        self.world.run_for(self.seconds + rest)
        for name, delay in self.delays.items():
            beyond = delay - median(each for other, each in self.delays.items() if other != name)
            if beyond > 0.05:
                self._add("distance", name, -60, 120, f"{beyond:.3f}").is_above_threshold = beyond >= 0.1
        return Capture(
            self.title, self.frames, self.addresses, self.incidents, EPOCH_NS + round(self.start * 1e9)
        )

    def _add(self, cause, party, start, length, title):
        title = f"{cause} at {party} from {start:.1f} for {length:.1f} s: {title}"
        self.incidents.append(Incident(cause, party if party in self.delays else None, start, length, title))
        return self.incidents[-1]

    def _change(self, party, start, length, sides, **faults):
        for link in (links := self.links(party, sides)):
            for seconds, changed in ((start, replace(link.faults, **faults)), (start + length, link.faults)):
                self.at(seconds, lambda link=link, changed=changed: setattr(link, "faults", changed))
        return links

    def _watch_delays(self, link, incident):
        """The incident counts once every datagram for a second is 100 ms above the floor."""
        arrivals, floor, sizes, high_since = link.arrivals, link.faults.delay - link.faults.jitter, [], []

        def watched(size, now):
            sizes.append((now, size))
            for arrival in (found := arrivals(size, now)):
                high_since[:] = (high_since or [now]) if arrival - now - floor >= 0.1 else []
                incident.is_above_threshold |= bool(high_since) and now - high_since[0] >= 1
            return found

        link.arrivals = watched
        return sizes

    def _tap(self, name, host):
        """A node's own `--pcap` has the time at which it read a datagram, and tcpdump that of its arrival."""
        frames = self.frames.setdefault(name, [])

        def note(source, destination, data, segment_size):
            time = (
                self._arrivals.pop(bytes(data[:segment_size]), None) if destination == host.address else None
            )
            time = time if time and self._is_tcpdump else self.world.now
            frames.append((time, source, destination, bytes(data)))

        watch(host, note)

    def _note_connections(self, name):
        def on_connected(broker, connection, now):
            connections.append(connection)
            node.on_connected(broker, connection, now)

        node, connections = self.clients[name].node, self._connections.setdefault(name, [])
        node.pool.handler = Intercepted(node, on_connected=on_connected)


def random_capture(seed):
    """The seed picks the brokers, the clients, the traffic, and no incident, one, or two that may overlap."""
    random = Random(seed)

    def between(low, high):
        return exp(random.uniform(log(low), log(high)))

    names = [
        *(f"pub{n}" for n in range(random.choice([1, 1, 2]))),
        *(f"sub{n}" for n in range(random.choice([2, 3]))),
    ]
    delays = {name: between(0.001, 0.04) for name in names}
    causes = [random.choice(CAUSES) for _ in range(random.choice([0, 1, 1, 1, 2, 2]))]
    # A slow subscriber comes first, so that one is left for it.
    causes, free, parties = sorted(causes, key=lambda cause: cause != "slow subscriber"), list(names), []
    for cause in causes:
        parties.append(random.choice([n for n in free if n.startswith("sub") or cause != "slow subscriber"]))
        free.remove(parties[-1])
        if cause == "distance":
            delays[parties[-1]] += between(0.1, 0.35)
    traffic = random.choice(list(TRAFFIC)[2 * ("slow subscriber" in causes) :])
    stage = Stage(
        delays,
        seed,
        random.choice(["one broker", "one broker", "network", "ring"]),
        traffic,
        seconds=40 if traffic in ("sparse", "light") else 16,
        is_sealed=random.random() < 0.5,
        is_tcpdump=random.random() < 0.5,
        routing=random.choice(["advertise", "flood"]),
        overflow=random.choice(["wait", "drop"]),
        jitter=random.choice([0, 0.05, 0.15]),
        loss=random.choice([0, 0, 0.003]),
        released=[name for name in names if random.random() < 0.1],
    )
    stalled = random.sample(stage.brokers, len(stage.brokers))
    for cause, party in zip(causes, parties, strict=True):
        start, sides = random.uniform(2, 7), random.choice([(False,), (True,), (False, True)])
        if cause in CAUSES[:3] and len(stage.brokers) > 1 and random.random() < 0.15:
            party = ("b", "a")
        if cause == "loss":
            stage.loss(
                party, start, random.uniform(0.2, 1) * (stage.seconds - start), sides, between(0.02, 0.35)
            )
        elif cause == "queue":
            size = (
                {"share": random.uniform(0.3, 0.85)} if random.random() < 0.5 else {"delay": between(0.1, 1)}
            )
            stage.queue(party, start, between(1.5, 8), random.random() < 0.5, **size)
        elif cause == "outage":
            length = between(1, 8) if random.random() < 0.85 else 60
            stage.outage(party, start, length, random.choice([sides, (False, True)]))
        elif cause == "slow subscriber":
            stage.slow_subscriber(party, start - 2, stage.seconds, random.choice([0, between(0.05, 0.6)]))
        elif cause == "broker stall" and stalled:
            stage.stall(stalled.pop(), start, between(1, 6))
    return stage.play()


class Judgement(NamedTuple):
    said: list  # each incident above the thresholds, with the cause that was given for it, or None
    innocent: list  # the verdicts that name a party with no incident
    further: list  # the other verdicts that match no incident

    @property
    def missed(self):
        return [incident for incident, cause in self.said if cause != incident.cause]


def judge(capture, verdicts):
    """A verdict is for an incident if it names its party, and overlaps it or the two seconds after."""

    def concerns(verdict, incident):
        start, end = ((verdict[name] - capture.start_ns) / 1e9 for name in ("start_ns", "end_ns"))
        overlaps = start < incident.start + incident.length + 2 and end > incident.start
        return overlaps and capture.party(verdict) == incident.party

    said = []
    for incident in capture.incidents:
        if incident.is_above_threshold:
            causes = [verdict["cause"] for verdict in verdicts if concerns(verdict, incident)]
            said.append((incident, incident.cause if incident.cause in causes else next(iter(causes), None)))
    unmatched = [
        verdict
        for verdict in verdicts
        if not any(concerns(verdict, each) and each.cause == verdict["cause"] for each in capture.incidents)
    ]
    guilty = {incident.party for incident in capture.incidents}
    innocent = [verdict for verdict in unmatched if capture.party(verdict) not in guilty]
    return Judgement(said, innocent, [verdict for verdict in unmatched if verdict not in innocent])
