"""Lists the datagrams that carried one message, for its story."""

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.keys import mix
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.number_block import NumberBlock
from pubsub_udp.wire.header import Kind


def write_transmissions(block: NumberBlock, recovered: Rows, index: int, output: Collector) -> None:
    """Write the datagrams of every stream's message with this index.

    The bindings stage resolves the streams."""
    chunks = Rows.joined([block.chunks, recovered])
    chunks["by_symbol"] = np.arange(len(chunks)) >= len(block.chunks)
    is_head = (chunks["stream"] != 0) & (chunks["kind"] == Kind.PUBLICATION)
    heads = chunks[is_head & (chunks["first"] <= index) & (index < chunks["first"] + chunks["count"])]
    streams = dict(
        zip(mix(heads["topic"], heads["sequence"]).tolist(), heads["stream"].tolist(), strict=True)
    )
    chunks["record"] = mix(chunks["topic"], chunks["sequence"])
    chunks = chunks[np.isin(chunks["record"], list(streams))]
    number, acks = chunks["number"], block.acks.sorted_by("number", "prompt_ns")
    place = np.searchsorted(acks["number"], number)
    is_answered = block.arrived[number] & (place < len(acks))
    rows = link_tables.BOUND_TRANSMISSIONS.of(
        len(chunks),
        stream=[streams[each] for each in chunks["record"].tolist()],
        connection=block.connection,
        from_listener=block.from_listener,
        number=number + block.base,
        fate=block.fates()[number],
        **block.places(number),
        **{
            name: chunks[name]
            for name in ("start", "end", "size", "age_us", "resent", "redundant", "by_symbol")
        },
        **{f"ack_{name}": np.append(acks[name], 0)[place] * is_answered for name in ("flow", "frame")},
    )
    channel_id = chunks["topic"] * 2 + block.from_listener
    output.scatter(link_tables.BOUND_TRANSMISSIONS, rows, rows["connection"], channel_id)
