"""Merges the rows that many micro-batches have extracted under one key, so that they do not pile up."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import factorize, greatest, least
from pubsub_udp.analysis.stages import classic_tables, client_tables, link_tables
from pubsub_udp.analysis.tables import ArrayTable, PackedTable, RowTable, Table
from pubsub_udp.capture.columns import Column

HISTORY_NS: Final = 3600 * 10**9  # The diagnosis remembers this much of each connection.
_SPANS: Final = (link_tables.CARRIED, link_tables.BOUND_MESSAGES, client_tables.SIGHTINGS)
_SETS: Final = (link_tables.BOUND_STREAMS, link_tables.BOUND_RECORDS)
_EXTREMES: Final = {"first": least, "first_ns": least, "last": greatest, "last_ns": greatest}


def compacted(table: Table, group: Group) -> Iterator[Written]:
    output = Collector()
    if isinstance(table, PackedTable):
        rows = group.columns(table)
        output.write_array(table, group.key, {name: rows[name] for name in table.columns})
    elif isinstance(table, ArrayTable):
        output.write_array(table, group.key, _merged(table, group.array(table)))
    elif table is link_tables.FLOWS:
        flows: dict[int, link_tables.Flow] = {}
        for flow in sorted(group.rows(link_tables.FLOWS)):
            known = flows.get(flow.flow, flow)
            flows[flow.flow] = known._replace(last_ns=max(known.last_ns, flow.last_ns))
        output.write(link_tables.FLOWS, group.key, *flows.values())
    elif isinstance(table, RowTable):
        found = group.rows(table)
        output.write(
            table, group.key, *(found if table is classic_tables.CLASSIC_PACKETS else dict.fromkeys(found))
        )
    return output.drain()


def _merged(table: ArrayTable, rows: Column) -> Column:
    if table in _SETS:
        return np.unique(rows)
    if table is client_tables.CREDITS:
        return rows.compress(rows["time_ns"] > rows["time_ns"].max() - HISTORY_NS)
    if table not in _SPANS:
        return rows
    codes, examples = factorize(*(rows[name] for name in table.columns if name not in _EXTREMES))
    merged = rows.take(examples)
    for name in _EXTREMES.keys() & table.columns:
        merged[name] = _EXTREMES[name](len(merged), codes, rows[name])
    return merged
