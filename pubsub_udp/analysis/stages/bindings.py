"""Finds the streams of one channel's abridged batches.

Such a batch names its stream only now and then, and otherwise has the number of a binding. A number is never
reused on its channel, so one batch that binds it resolves all the others, also the earlier ones. If the
capture has none, the provisional id stays, and the stream cannot be followed beyond this channel.
"""

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.capture.columns import Column


def resolve_bindings(group: Group, output: Collector) -> None:
    connection, channel_id = group.key
    bound = group.array(link_tables.BOUND_STREAMS)

    carried = group.array(link_tables.BOUND_MESSAGES)
    streams = resolved(carried["stream"], bound)
    carried["is_provisional"], carried["stream"] = streams == carried["stream"], streams
    output.write_array(link_tables.CARRIED, (connection,), carried)

    transmissions = group.array(link_tables.BOUND_TRANSMISSIONS)
    transmissions["stream"] = resolved(transmissions["stream"], bound)
    output.write_array(results.TRANSMISSIONS, (), transmissions)

    wanted = np.unique(group.array(link_tables.BOUND_RECORDS))
    provisional, size = wanted["provisional"], len(wanted)
    rows = link_tables.RESOLVED_STREAMS.of(size, provisional=provisional, stream=resolved(provisional, bound))
    output.scatter(
        link_tables.RESOLVED_STREAMS,
        rows,
        np.full(size, connection),
        np.full(size, channel_id),
        wanted["block"],
    )


def resolved(streams: Column, bound: Column) -> Column:
    """Return the ids, with each `provisional` one of `bound` replaced by its `stream`."""
    if not len(bound):
        return streams
    bound = bound.take(np.lexsort((bound["stream"], bound["provisional"])))
    place = np.minimum(np.searchsorted(bound["provisional"], streams), len(bound) - 1)
    return np.where(bound["provisional"][place] == streams, bound["stream"][place], streams)
