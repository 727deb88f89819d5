"""Steady traffic on the simulator through an incident that a seed picks, with each message's true latency."""

from dataclasses import replace
from random import Random
from typing import NamedTuple

import numpy as np

from pubsub_udp.broker.keys import Keyring
from pubsub_udp.sim.faults import Faults
from pubsub_udp.sim.world import World
from pubsub_udp.wire.handshake import ALL_CAPABILITIES
from tests.analysis.without_spark import deliveries_of, report_of
from tests.capture.building import EPOCH_NS, write_pcap
from tests.capture.taps import tap
from tests.keys import MASTER

KINDS = ("queue", "queue of ACKs", "loss", "outage", "nothing")
CLIENTS = ("pub", "sub")
SECONDS = 10
START, LENGTH = 3, 3  # of the incident, in seconds after the first message


class Run(NamedTuple):
    title: str
    frames: dict  # by host
    published_ns: np.ndarray
    received_ns: np.ndarray

    @property
    def latencies_ms(self):
        return (self.received_ns - self.published_ns) / 1e6

    def files(self, folder, places):
        return [write_pcap(folder / place, self.frames[place]) for place in places]


def run_incident(seed, kind=None, client=None, is_stamped=True, is_sealed=None):
    """The arguments overrule the seed's choices."""
    random = Random(seed)
    choices = random.choice(KINDS), random.choice(CLIENTS), random.random() < 0.5
    kind, client, is_sealed = (
        chosen if given is None else given
        for given, chosen in zip((kind, client, is_sealed), choices, strict=True)
    )
    rate, size = random.choice([(100, 500), (50, 20), (20, 2500)])
    world = World(seed, keys=Keyring([MASTER]) if is_sealed else None)
    for name in CLIENTS:
        delay = random.choice([0.001, 0.01, 0.05, 0.15])
        faults = Faults(delay=delay, jitter=delay * random.choice([0, 0.05, 0.2]))
        world.link(name, "broker").faults = world.link("broker", name).faults = faults
    options = {"secret": MASTER.secret if is_sealed else None, "capabilities": ALL_CAPABILITIES * is_stamped}
    publisher, subscriber = (world.client(name, **options) for name in CLIENTS)
    hosts = {"broker": world.broker_host, "pub": publisher.host, "sub": subscriber.host}
    frames = {name: tap(world, host) for name, host in hosts.items()}
    reader = subscriber.subscribe("stock")
    world.run_for(2)

    times = world.now + np.arange(SECONDS * rate) / rate
    for time in times.tolist():
        world.at(time, lambda: publisher.publish("stock", [bytes(size)]))
    data_way = ("pub", "broker") if client == "pub" else ("broker", "sub")
    there, back = world.link(*data_way), world.link(*data_way[::-1])
    changes = {
        "queue": {there: {"bandwidth": 0.7 * 8 * rate * (size + 50), "queue_time": 5}},
        "queue of ACKs": {back: {"bandwidth": 0.3 * 8 * rate * 55, "queue_time": 1}},
        "loss": {link: {"loss": 0.1} for link in (there, back)},
        "outage": {link: {"loss": 1} for link in (there, back)},
        "nothing": {},
    }[kind]
    for link, change in changes.items():
        for after, faults in ((START, replace(link.faults, **change)), (START + LENGTH, link.faults)):
            world.at(times[0] + after, lambda link=link, faults=faults: setattr(link, "faults", faults))
    world.run_until(lambda: len(reader.messages) == len(times) and publisher.is_flushed, within=120)
    world.run_for(1)
    publisher.close()
    subscriber.close()
    title = f"seed {seed}: {kind} at {client}, {rate} messages of {size} B a second{', sealed' * is_sealed}"
    in_ns = (
        EPOCH_NS + np.round(np.array(each) * 1e9).astype(np.int64) for each in (times, reader.arrival_times)
    )
    return Run(title, frames, *in_ns)


def wrong_percentiles(truth, report):
    """Return the p50 and p99, overall and of each second, that are off by over 10% and over 2 ms."""
    seconds = truth.received_ns // 10**9
    by_second = {row["start_ns"] // 10**9: row["latency_ms"] for row in report["intervals"]}
    (topic,) = (topic for topic in report["topics"] if topic["delivered"])
    cases = [("overall", topic["latency_ms"], truth.latencies_ms)]
    cases += [
        (f"second {each}", by_second.get(each), truth.latencies_ms[seconds == each])
        for each in np.unique(seconds)
    ]
    return [
        f"{name}: p{percent} is {found and found[f'p{percent}']} ms, for {true:.1f}"
        for name, found, samples in cases
        for percent, true in zip(
            (50, 99), np.percentile(samples, [50, 99], method="inverted_cdf"), strict=True
        )
        if not found or abs(found[f"p{percent}"] - true) > max(0.1 * true, 2)
    ]


def outside_their_range(truth, rows):
    """Return the messages whose true latency is not between their bounds."""
    return [
        f"message {index}: {truth.latencies_ms[index - 1]:.2f} ms is not in {low / 1e6} to {high / 1e6}"
        for first, last, low, high in rows[["first", "last", "latency_low_ns", "latency_high_ns"]].tolist()
        for index in range(first, last + 1)
        if low >= 0 and not low / 1e6 <= truth.latencies_ms[index - 1] <= high / 1e6
    ]


def errors_of(truth, paths, is_exact=True):
    """Return what the analysis of these files gets wrong. Only the ranges count, unless it `is_exact`."""
    errors = outside_their_range(truth, deliveries_of(*paths))
    return errors + (wrong_percentiles(truth, report_of(*paths, interval=1)) if is_exact else [])
