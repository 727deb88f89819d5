"""Takes what the links bring, and hands each record to the part of the network that it is for."""

from dataclasses import dataclass
from typing import Any

from pubsub_udp.cluster.links.link import Link
from pubsub_udp.cluster.tree.forwarding import Forwarding
from pubsub_udp.cluster.tree.history_queries import HistoryQueries
from pubsub_udp.cluster.tree.incarnations import Incarnations
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours
from pubsub_udp.cluster.tree.remote_calls import RemoteCalls
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.transport.records import Incoming
from pubsub_udp.wire import peering
from pubsub_udp.wire.control import OUTCOME
from pubsub_udp.wire.header import Kind


@dataclass
class Dispatcher:
    neighbours: Neighbours
    router: Router
    forwarding: Forwarding
    calls: RemoteCalls
    queries: HistoryQueries
    incarnations: Incarnations

    def is_name_taken(self, name: str, broker: int, now: float) -> bool:
        self.router.update_tree(now)
        return any(each.name == name and each.broker != broker for each in self.router.tree.brokers.values())

    def on_link_up(self, link: Link, now: float) -> None:
        self.router.update_tree(now)
        neighbour = self.neighbours.add(link)
        self.incarnations.on_link_up(neighbour, now)
        self.router.add_hop(neighbour.hop, now)

    def on_link_down(self, link: Link, now: float) -> None:
        hop = self.neighbours.by_link.pop(link.connection.id).hop
        self.router.remove_hop(hop, link.has_died(now) or link.has_said_goodbye)
        self.router.update_tree(now)
        self.calls.on_link_down(hop, now)

    def on_record(self, link: Link, incoming: Incoming, now: float) -> None:
        neighbour, kind = self.neighbours.by_link[link.connection.id], incoming.kind
        if kind in (Kind.PUBLICATION, Kind.GAP):
            self.forwarding.receive(neighbour, incoming, now)
        elif kind == Kind.RECEIPT:
            neighbour.on_receipt(peering.RECEIPT.decode(incoming.body), now)
        elif kind in (Kind.CREATION, Kind.END):
            neighbour.on_channel(incoming)
        elif kind == Kind.MESSAGE:
            self.calls.on_reply(OUTCOME.decode(incoming.body), neighbour.hop, now)
        elif codec := peering.CODECS.get(kind):
            self._on_control(codec.decode(incoming.body), neighbour, incoming.born, now)

    def _on_control(self, control: Any, neighbour: Neighbour, born: float, now: float) -> None:
        if isinstance(control, peering.Call):
            self.calls.on_call(control, neighbour, born, now)
        elif isinstance(control, peering.Query):
            self.router.update_tree(now)
            self.queries.on_query(control, neighbour, now)
        elif isinstance(control, peering.Answer):
            self.queries.on_answer(control, neighbour.hop, born, now)
        elif isinstance(control, peering.Incarnation):
            self.incarnations.receive(control, neighbour, born, now)
        elif isinstance(control, peering.Identity):
            self.incarnations.receive_identity(control, neighbour, now)
        else:
            self.router.receive(control, neighbour.hop, now)
