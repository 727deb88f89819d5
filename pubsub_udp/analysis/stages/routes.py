"""Describes the channels that carried one block of one stream's messages."""

from typing import Final

import numpy as np

from pubsub_udp.analysis.keys import run_starts
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import message_tables
from pubsub_udp.analysis.stages.brokers import identify
from pubsub_udp.analysis.stages.link_tables import NAMELESS, Broker
from pubsub_udp.analysis.stages.message_tables import Role
from pubsub_udp.capture.columns import Column

_INDEX_BITS: Final = 40  # These bits hold an index within its block, and the others the subscriber.
CLIENT: Final = -1  # This stands for a client, as a sender or a receiver.

Spans = tuple[Column, Column]


class Routes:
    def __init__(self, routes: Column, first_index: int) -> None:
        self._routes = routes.take(np.argsort(routes["channel"]))
        self._base = first_index
        self.sender, self.receiver = self._number_brokers()

    def of(self, channels: Column) -> Column:
        """Return each channel's row."""
        starts = np.flatnonzero(run_starts(channels))
        rows = np.searchsorted(self["channel"], channels[starts])
        return np.repeat(rows, np.diff(starts, append=len(channels)))

    def __getitem__(self, name: str) -> Column:
        return np.ascontiguousarray(self._routes[name])

    def in_role(self, rows: Rows, role: Role) -> Rows:
        """Return the rows whose channel has this role.

        Here and in the next two methods, rows need a `route`."""
        is_in_role: Column = self["role"] == role
        return rows[is_in_role.take(rows["route"])]

    def received(self, transfers: Rows) -> Column:
        is_incomplete = self["has_holes"] | self["starts_late"]
        enough = np.where(is_incomplete, message_tables.BEHIND_HOLE, message_tables.HANDED_ON)
        received: Column = transfers["state"] >= enough[transfers["route"]]
        return received

    def spans(self, rows: Rows) -> Spans:
        """Return indices that are moved apart for each subscriber, so that all can be counted at once."""
        subscribers = np.sort(self["subscriber"])
        shift = (np.searchsorted(subscribers, self["subscriber"]) << _INDEX_BITS + 2)[rows["route"]]
        reach = 1 << _INDEX_BITS
        first, last = (np.clip(rows[name] - self._base, -reach, reach) + shift for name in ("first", "last"))
        return first, last

    def _number_brokers(self) -> tuple[Column, Column]:
        role, ends = self["role"], ("sender", "receiver")
        names, addresses = (np.stack([self[f"{end}_{part}"] for end in ends]) for part in Broker._fields)
        is_client = np.stack([role == Role.PUBLISHING, role == Role.DELIVERING])
        numbers = np.where(is_client, CLIENT, 0)
        # With no sign of a network there is one broker, whatever addresses its clients know it by.
        if (role == Role.FORWARDING).any() or len(set(names[~is_client].tolist()) - {NAMELESS}) > 1:
            brokers = list(map(Broker, names[~is_client].tolist(), addresses[~is_client].tolist()))
            identity = identify(brokers)
            numbers[~is_client] = np.unique([identity[broker] for broker in brokers], return_inverse=True)[1]
        return numbers[0], numbers[1]
