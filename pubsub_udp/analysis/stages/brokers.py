"""Tells the brokers of a network apart, and finds where messages leave the capture's sight."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import fingerprint
from pubsub_udp.analysis.stages import link_tables, message_tables
from pubsub_udp.analysis.stages.link_tables import NAMELESS, Broker

_ON_EVERY_HOST: Final = ("127.", "[::1]", "0.0.0.0", "[::]")


def broker_at(name: str | None, address: str, file: str) -> Broker:
    """Return a broker's fingerprints. A loopback or wildcard address identifies it only within one file."""
    place = f"{address} {file}" if address.startswith(_ON_EVERY_HOST) else address
    return Broker(fingerprint(name) if name else NAMELESS, fingerprint(place))


def identify(brokers: Iterable[Broker]) -> dict[Broker, int]:
    """Return one number for each real broker. A connection older than the capture shows only its address."""
    distinct = sorted(set(brokers))
    names = {broker.address: broker.name for broker in distinct if broker.name != NAMELESS}
    return {broker: broker.name or names.get(broker.address, broker.address) for broker in distinct}


def find_edge_hops(group: Group, output: Collector) -> None:
    """Find the hops after which the capture loses sight of a stream.

    A file that has only one broker's connections cannot show what its neighbours did with a message."""
    if not (forwards := group.rows(link_tables.FORWARDS)):
        return
    observed = set(group.rows(link_tables.OBSERVED_BROKERS))
    identity = identify(broker for _, brokers in observed for broker in brokers)
    connections = defaultdict(list)
    for file, brokers in observed:
        connections[file].append({identity[broker] for broker in brokers})
    centres = {file: set.intersection(*ends) for file, ends in connections.items()}
    for hop, senders, streams in forwards:
        if all(identity[sender] in centres[file] for file, (sender,) in senders):
            for stream in streams:
                output.write(message_tables.LAST_SEEN_HOPS, (stream,), hop)
