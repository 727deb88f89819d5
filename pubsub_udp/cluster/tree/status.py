"""Adds the network's part to a broker's status."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pubsub_udp.broker.lazy_tables import LazyDict, LazyList
from pubsub_udp.cluster.links.manager import LinkManager
from pubsub_udp.cluster.tree.absent_stores import AbsentStores
from pubsub_udp.cluster.tree.backlogs import Backlogs
from pubsub_udp.cluster.tree.catch_up import CatchUp
from pubsub_udp.cluster.tree.directory import Directory
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.models.model import Row as TableRow
from pubsub_udp.cluster.tree.neighbour import Neighbours
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.cluster.tree.topology import Tree
from pubsub_udp.transport.node import format_address

Row = dict[str, Any]


@dataclass
class TreeStatus:
    router: Router
    links: LinkManager
    neighbours: Neighbours
    catch_up: CatchUp
    forwarding: Forwarding
    backlogs: Backlogs
    absent_stores: AbsentStores

    def add_rows(self, status: Row) -> None:
        model = self.router.model
        if not model.needs_advertisements:
            status["advertisements"] = LazyList(())
        for table, rows in (
            ("advertisements", map(_table_row, model.advertisements())),
            ("subscriptions", map(_table_row, model.subscriptions())),
            ("routes", self._routes()),
        ):
            status[table] = LazyList(chain(status[table].items, rows))
        status["peers"] = self._peers()
        status["network"] = self._network() | model.status()

    def _routes(self) -> Iterator[Row | None]:
        """Yield a row for each client of another broker."""
        router, directory = self.router, self.router.directory
        lines: dict[str, dict[str, None]] = {}
        for line in router.model.subscriptions():
            if line:
                lines.setdefault(line.client, {})[line.topic] = None
            yield None
        hordes: dict[str, dict[str, None]] = {}
        for offers in list(directory.offers.rows.values()):
            for offer in list(offers):
                hordes.setdefault(offer.client, {})[offer.command.partition(".")[0]] = None
                yield None
        for client in list(directory.routes.rows):
            if (route := directory.route_to(client)) and (hop := router.hop_towards(route.broker)):
                yield {
                    "client": client,
                    "via": hop.name,
                    "link": "udp",
                    "hordes": sorted(hordes.pop(client, ())),
                    "nice": route.nice,
                    "lines": list(lines.pop(client, ())),
                }
            else:
                yield None

    def _peers(self) -> list[Row]:
        router = self.router
        peers = {name: self._peer(name) for name in self.neighbours.sent}
        for dial in self.links.dials:
            if not dial.is_self:
                row = peers.setdefault(dial.name, self._peer(dial.name))
                row |= {"address": str(dial.destination), "problem": dial.problem}
        for link in self.links.up:
            row, connection = peers[link.name], link.connection
            row["up"] |= connection.id in router.tree.edges
            row["on_tree"] |= connection.id in router.tree_hops
            row["address"] = format_address(connection.path.remote)
            row |= {
                "rtt_ms": round(connection.rtt.smoothed * 1000, 3),
                "problem": self.links.problem_of(link),
            }
        return list(peers.values())

    def _peer(self, name: str) -> Row:
        sent = dict(self.neighbours.sent.get(name, {}))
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

    def _network(self) -> Row:
        tree = self.router.tree
        on_tree = {branch.link for branch in tree.branches.values()}
        links: dict[tuple[str, ...], bool] = {}
        for link, ends in tree.edges.items():
            names = tuple(sorted(map(tree.name_of, ends)))
            links[names] = links.get(names, False) or link in on_tree
        return {
            "ready": self.router.is_ready,
            "root": tree.name_of(tree.root),
            "brokers": sorted(state.name for state in tree.brokers.values()),
            "links": [{"between": list(names), "on_tree": links[names]} for names in sorted(links)],
            "clients": LazyDict(_brokers_of_clients(self.router.directory, tree)),
            "awaited": list(
                dict.fromkeys([*self.catch_up.awaited, *self.absent_stores.names, *self.backlogs.awaited])
            ),
            "backlogs": LazyList(self.backlogs.listing()),
            "kept_bytes": self.catch_up.kept_bytes,
            "wasted": self.forwarding.wasted,
        }


def _table_row(row: TableRow | None) -> Row | None:
    return {"topic": row.topic, "filter": row.where or None, "via": row.hop.name} if row else None


def _brokers_of_clients(directory: Directory, tree: Tree) -> Iterator[tuple[str, str] | None]:
    for client in list(directory.routes.rows):
        route = directory.route_to(client)
        yield (client, tree.name_of(route.broker)) if route else None
