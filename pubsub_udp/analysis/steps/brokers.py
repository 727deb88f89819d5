"""Tells the brokers of a network apart, and finds where messages leave the capture's sight."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Final

from pubsub_udp.analysis.grouping import fingerprint
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.steps import link_tables, message_tables
from pubsub_udp.analysis.steps.link_tables import NAMELESS, Broker

_ON_EVERY_HOST: Final = ("127.", "[::1]", "0.0.0.0", "[::]")


def broker_at(name: str | None, address: str, file: str) -> Broker:
    """A loopback or wildcard address tells a broker only within one file."""
    place = f"{address} {file}" if address.startswith(_ON_EVERY_HOST) else address
    return Broker(fingerprint(name) if name else NAMELESS, fingerprint(place))


def identify(brokers: Iterable[Broker]) -> dict[Broker, int]:
    """One number for each real broker. A connection that is older than the capture shows only its address."""
    distinct = sorted(set(brokers))
    names = {broker.address: broker.name for broker in distinct if broker.name != NAMELESS}
    return {broker: broker.name or names.get(broker.address, broker.address) for broker in distinct}


def find_horizon(inbox: Inbox, outbox: Outbox) -> None:
    """A file that has only one broker's connections cannot show what its neighbours did with a message."""
    if not (forwards := inbox.notes(link_tables.FORWARDS)):
        return
    sighted = set(inbox.notes(link_tables.SIGHTED_BROKERS))
    identity = identify(broker for _, brokers in sighted for broker in brokers)
    connections = defaultdict(list)
    for file, brokers in sighted:
        connections[file].append({identity[broker] for broker in brokers})
    centres = {file: set.intersection(*ends) for file, ends in connections.items()}
    for hop, senders, streams in forwards:
        if all(identity[sender] in centres[file] for file, sender in senders):
            for stream in streams:
                outbox.note(message_tables.LAST_SEEN_HOPS, Key(stream), hop)
