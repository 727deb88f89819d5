"""The network's part of a broker's status."""

from typing import TYPE_CHECKING, Any

from pubsub_udp.routing.model import Row as TableRow
from pubsub_udp.transport.node import format_address

if TYPE_CHECKING:
    from pubsub_udp.broker.network.core import Network

Row = dict[str, Any]


def add_network_rows(status: Row, network: "Network") -> None:
    model = network.router.model
    lines = list(model.subscriptions())
    if not model.needs_advertisements:
        status["advertisements"] = []
    status["advertisements"] += map(_table_row, model.advertisements())
    status["subscriptions"] += map(_table_row, lines)
    status["routes"] += _routes(network, lines)
    status["peers"] = _peers(network)
    status["network"] = _network(network) | model.status()


def _table_row(row: TableRow) -> Row:
    return {"topic": row.topic, "filter": row.where or None, "via": row.hop.name}


def _routes(network: "Network", lines: list[TableRow]) -> list[Row]:
    router, directory = network.router, network.router.directory
    routes = {}
    for client in directory.routes.rows:
        if (route := directory.route_to(client)) and (hop := router.hop_towards(route.broker)):
            routes[client] = {
                "client": client,
                "via": hop.name,
                "link": "udp",
                "hordes": [],
                "nice": route.nice,
                "lines": [],
            }
    listed: list[tuple[str, str, str]] = [(row.client, "lines", row.topic) for row in lines]
    listed += sorted(
        (offer.client, "hordes", offer.command.partition(".")[0])
        for offers in directory.offers.rows.values()
        for offer in offers
    )
    names: dict[tuple[str, str], dict[str, None]] = {}
    for client, column, name in listed:
        names.setdefault((client, column), {})[name] = None
    return [
        row | {column: list(names.get((client, column), ())) for column in ("hordes", "lines")}
        for client, row in routes.items()
    ]


def _peers(network: "Network") -> list[Row]:
    router = network.router
    peers = {name: _peer(network, name) for name in network.neighbours.sent}
    for dial in network.links.dials:
        if not dial.is_self:
            row = peers.setdefault(dial.name, _peer(network, dial.name))
            row |= {"address": format_address(dial.addresses[0]), "problem": dial.problem}
    for link in network.links.up:
        row, connection = peers[link.name], link.connection
        row["up"] |= connection.id in router.tree.edges
        row["on_tree"] |= connection.id in router.tree_hops
        row["address"] = format_address(connection.path.remote)
        row |= {"rtt_ms": round(connection.rtt.smoothed * 1000, 3), "problem": None}
    return list(peers.values())


def _peer(network: "Network", name: str) -> Row:
    sent = dict(network.neighbours.sent.get(name, {}))
    return {
        "name": name,
        "up": False,
        "publications_sent": sent.pop("publications", 0),
        "address": None,
        "on_tree": False,
        "rtt_ms": None,
        "problem": None,
        "control_sent": sent,
    }


def _network(network: "Network") -> Row:
    tree = network.router.tree
    on_tree = {branch.link for branch in tree.branches.values()}
    links: dict[tuple[str, ...], bool] = {}
    for link, ends in tree.edges.items():
        names = tuple(sorted(map(tree.name_of, ends)))
        links[names] = links.get(names, False) or link in on_tree
    clients = (network.router.directory.route_to(client) for client in network.router.directory.routes.rows)
    return {
        "ready": network.router.is_ready,
        "root": tree.name_of(tree.root),
        "brokers": sorted(state.name for state in tree.brokers.values()),
        "links": [{"between": list(names), "on_tree": links[names]} for names in sorted(links)],
        "clients": {route.client: tree.name_of(route.broker) for route in clients if route},
        "awaited": network.outbox.absences.names,
        "kept_bytes": network.outbox.absences.bytes,
        "wasted": network.forwarding.wasted,
    }
