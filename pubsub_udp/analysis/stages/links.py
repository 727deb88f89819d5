"""Completes a link's row with what its channels found."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import groupby, islice
from typing import Any

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.stages import link_tables
from pubsub_udp.analysis.stages.link_tables import Event, Example


def finish_link(group: Group, output: Collector) -> None:
    files = {flow.flow: flow.file for flow in group.rows(link_tables.LINK_FILES)}
    for figures in group.rows(link_tables.PARTIAL_LINKS):
        # A datagram was needless only if all that it repeated was.
        chunks = Counter(group.array(link_tables.NEEDLESS_CHUNKS).tolist())
        needless = [(number, *place) for (number, of, *place), count in chunks.items() if count >= of]
        examples = group.rows(link_tables.EXAMPLES) + [
            Example(Event.RETRANSMITTED_NEEDLESSLY, *row) for row in needless
        ]
        figures["examples"] = first_examples(
            (event, number, files[flow], frame, time_ns) for event, number, flow, frame, time_ns in examples
        )
        if figures["shows_records"]:
            figures["retransmitted_needlessly"] = len(needless)
            figures["goodput_bps"] = goodput_bps(sum(group.rows(link_tables.RECEIVED_BYTES)), figures)
        output.write(results.LINKS, (), link_row(figures))


def link_row(figures: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row of `links`, in which any absent figure is unknown."""
    return {name: figures.get(name) for name in results.LINKS.schema.names} | {
        name: figures.get(name, False) for name in ("between_brokers", "sealed", "stamped")
    }


def goodput_bps(size: int, figures: Mapping[str, Any]) -> float | None:
    duration_ns = figures["last_ns"] - figures["first_ns"]
    return size * 8e9 / duration_ns if duration_ns else None


def first_examples(examples: Iterable[tuple[int, int, str, int, int]]) -> list[dict[str, Any]]:
    """Return the first few examples of each event.

    Each is given as an event, a number to order it by, a file, a frame and a time."""
    return [
        {"event": Event(event).name.lower(), "file": file, "frame": frame, "time_ns": time_ns}
        for _, of_event in groupby(sorted(set(examples)), lambda example: example[0])
        for event, _, file, frame, time_ns in islice(of_event, link_tables.MAX_EXAMPLES)
    ]
