"""Tells which connections belong to one client, across reconnections, restarts and changes of address."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import factorize, fingerprint, greatest, least
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import Caller, Identity


class _Sighting(NamedTuple):
    first_ns: int
    last_ns: int
    client: int
    listener: int


def identify_clients(group: Group, output: Collector) -> None:
    """Write each connection's identity.

    A client is known by its name, or else by its instance id. A connection without a handshake goes by its
    address."""
    sightings, callers = (
        _sightings(group),
        {c.connection: c for c in sorted(group.rows(client_tables.CALLERS))},
    )
    between_brokers = set(group.rows(client_tables.BROKER_CONNECTIONS))
    popularity = Counter(each.listener for own in sightings.values() for each in own)
    last_ns: dict[int, int] = defaultdict(int)
    greeted: dict[int, list[tuple[int, Caller]]] = defaultdict(list)
    for connection, own in sightings.items():
        for each in own:
            for address in (each.client, each.listener):
                last_ns[address] = max(last_ns[address], each.last_ns)
            if connection in callers:
                greeted[each.client].append((each.first_ns, callers[connection]))

    brokers = _brokers_by_address(
        {each: sightings[each] for each in sorted(between_brokers & sightings.keys())}, callers, popularity
    )
    for address, broker in brokers.items():
        last_ns[broker] = max(last_ns[broker], last_ns[address])

    for connection in sightings.keys() | callers.keys():
        own = sightings.get(connection) or [_Sighting(0, 0, 0, 0)]  # it lies outside the window
        # A capture may show both sides of a relay. The broker is the address that most connections share.
        nearest = max(own, key=lambda each: (popularity[each.listener], each.first_ns))
        neighbours = (found for each in own for found in greeted[each.client])
        stranger = Caller(connection, 0, own[0].client)
        caller = callers.get(connection) or min(neighbours, default=(0, stranger))[1]
        client = caller.name or caller.instance
        if connection in between_brokers:
            one, other = (brokers.get(each, each) for each in (nearest.client, nearest.listener))
            nearest = nearest._replace(client=one, listener=other)
            client = fingerprint(repr(sorted([nearest.client, nearest.listener])))
        end_ns = max(last_ns[nearest.client], last_ns[nearest.listener])
        identity = Identity(client, caller.instance, nearest.client, nearest.listener, end_ns)
        output.write(client_tables.IDENTITY, (connection,), identity)


def _brokers_by_address(
    sightings: Mapping[int, Sequence[_Sighting]], callers: Mapping[int, Caller], popularity: Counter[int]
) -> dict[int, int]:
    """Map each address of a linked broker to its most used one.

    Behind a NAT or a relay a broker has several. Those at one end of a connection belong together, and so do
    those from which one run of a broker has called."""
    together: dict[Hashable, set[int]] = defaultdict(set)
    for connection, own in sightings.items():
        run = callers[connection].instance if connection in callers else None
        together["caller", run or connection].update(each.client for each in own)
        together["listener", connection].update(each.listener for each in own)
    groups: dict[int, set[int]] = {}
    for addresses in together.values():
        merged = addresses.union(*(groups.get(each, ()) for each in addresses))
        groups |= dict.fromkeys(merged, merged)
    return {each: max(group, key=lambda one: (popularity[one], one)) for each, group in groups.items()}


def _sightings(group: Group) -> dict[int, list[_Sighting]]:
    """Return each connection's pairs of addresses, the earliest first."""
    rows = group.array(client_tables.SIGHTINGS)
    codes, examples = factorize(rows["connection"], rows["client"], rows["listener"])
    times_ns = least(len(examples), codes, rows["first_ns"]), greatest(len(examples), codes, rows["last_ns"])
    columns = (rows["connection"][examples], *times_ns, rows["client"][examples], rows["listener"][examples])
    found = defaultdict(list)
    for connection, *sighting in sorted(np.column_stack(columns).tolist()):
        found[connection].append(_Sighting(*sighting))
    return found
