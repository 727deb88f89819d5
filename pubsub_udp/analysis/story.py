"""Follows one message through a capture: each datagram that carried it, and what each subscriber got."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import NEVER, hexadecimal
from pubsub_udp.analysis.report import Analysis
from pubsub_udp.analysis.results import Fate, Figures
from pubsub_udp.analysis.wording import listed, quoted
from pubsub_udp.errors import CaptureError

_TOPICS_NAMED: Final = 5
_TABLES: Final = (
    *(results.STREAMS, results.TRANSMISSIONS, results.MESSAGE_GAPS, results.DELIVERIES),
    *(results.LINK_ENDS, results.FLOW_FILES),
)


def stories(analysis: Analysis, topic: str, index: int) -> list[Figures]:
    """Return a story for each publisher's run that has a message with this index on the topic.

    The analysis must have been opened for that index. Raise CaptureError if the capture has no such
    message."""
    found = analysis.pipeline.collect(_TABLES)
    streams = found.rows(results.STREAMS)
    if not (own := [stream for stream in streams if stream["topic"] == topic]):
        names = sorted({stream["topic"] for stream in streams})
        some = [*map(quoted, names[:_TOPICS_NAMED]), *["more"] * (len(names) > _TOPICS_NAMED)]
        known = f"it has {listed(some)}" if names else "it has no numbered messages at all"
        raise CaptureError(f"the capture has no topic {quoted(topic)}; {known}")
    teller = _MessageTracer(found, analysis.report)
    told = [story for stream in own if (story := teller.story(stream, index))["steps"]]
    if not told:
        raise CaptureError(f"no datagram in the capture carries message {index} of topic {quoted(topic)}")
    return sorted(told, key=lambda story: story["steps"][0]["time_ns"])


class _MessageTracer:
    def __init__(self, found: Group, report: Mapping[str, Any]) -> None:
        self._verdicts = report["verdicts"]
        self._brokers = {
            (link["connection"], link["src"]): {end: link[end] for end in ("src_broker", "dst_broker")}
            for link in report["links"]
            if link["between_brokers"]
        }
        self._files = dict(found.rows(results.FLOW_FILES))
        self._ends = {(each.connection, each.from_listener): each for each in found.rows(results.LINK_ENDS)}
        self._transmissions = np.unique(found.array(results.TRANSMISSIONS))
        self._deliveries = np.sort(found.array(results.DELIVERIES), order=["received_ns", "connection"])
        self._gaps = sorted(found.rows(results.MESSAGE_GAPS), key=lambda each: (each.time_ns, each.frame))

    def story(self, stream: Figures, index: int) -> Figures:
        steps = sorted(self._steps(stream["stream"]), key=lambda step: (step["time_ns"], step["frame"]))
        rows = self._deliveries[self._deliveries["stream"] == stream["stream"]]
        deliveries = [
            self._delivery(dict(zip(rows.dtype.names or (), row, strict=True))) for row in rows.tolist()
        ]
        born_ns = [
            each["received_ns"] - round(each["latency_ms"] * 1e6) for each in deliveries if each["latency_ms"]
        ]
        times_ns = [
            *born_ns,
            *(each["received_ns"] for each in deliveries),
            *(step["time_ns"] for step in steps),
        ]
        return {
            "topic": stream["topic"],
            "publisher": stream["publisher"],
            "stream": stream["stream"],
            "index": index,
            "published_ns": min(born_ns, default=None),
            "steps": steps,
            "deliveries": deliveries,
            "verdicts": self._during(times_ns, {step["connection"] for step in steps}),
        }

    def _steps(self, stream: int) -> Iterator[Figures]:
        rows = self._transmissions[self._transmissions["stream"] == stream]
        for values in rows.tolist():
            row = dict(zip(results.TRANSMISSIONS.columns, values, strict=True))
            kinds = {
                "repair symbol": row["by_symbol"],
                "repair copy": row["redundant"],
                "resent": row["resent"],
            }
            yield self._place(
                row["connection"], row["from_listener"], row["flow"], row["frame"], row["time_ns"]
            ) | {
                "kind": next((kind for kind, holds in kinds.items() if holds), "sent"),
                "number": row["number"],
                "age_ms": row["age_us"] / 1e3,
                "fate": Fate(row["fate"]).name.lower(),
                "bytes": None
                if (row["start"], row["end"]) == (0, row["size"])
                else [row["start"], row["end"]],
                "ack_file": self._files.get(row["ack_flow"]),
                "ack_frame": row["ack_frame"] or None,
            }
        first_gaps = {each.connection: each for each in reversed(self._gaps) if each.stream == stream}
        for gap in first_gaps.values():
            place = self._place(gap.connection, True, gap.flow, gap.frame, gap.time_ns)
            yield place | {"kind": "gap", "reason": gap.reason}

    def _place(self, connection: int, from_listener: bool, flow: int, frame: int, time_ns: int) -> Figures:
        ends = self._ends[connection, from_listener]
        return {
            "time_ns": time_ns,
            "file": self._files[flow],
            "frame": frame,
            "connection": hexadecimal(connection),
            "client": ends.client,
            "from_listener": from_listener,
            "src": ends.src,
            "dst": ends.dst,
            **self._brokers.get(
                (hexadecimal(connection), ends.src), {"src_broker": None, "dst_broker": None}
            ),
            **dict.fromkeys(("kind", "number", "age_ms", "fate", "bytes", "ack_file", "ack_frame", "reason")),
        }

    def _delivery(self, row: Mapping[str, int]) -> Figures:
        ends = self._ends[row["connection"], True]
        return {
            "subscriber": ends.client or ends.dst,
            "received_ns": row["received_ns"],
            **{
                name.removesuffix("_ns") + "_ms": row[name] / 1e6 if 0 <= row[name] < NEVER else None
                for name in results.DURATIONS
            },
        }

    def _during(self, times_ns: Sequence[int], connections: set[str]) -> list[Figures]:
        """Return the verdicts of that time that concern the message's path, or that cost messages."""
        return [
            verdict
            for verdict in self._verdicts
            if times_ns
            and verdict["start_ns"] <= max(times_ns)
            and verdict["end_ns"] >= min(times_ns)
            and (
                verdict["client"] is None
                or verdict["undelivered"]
                or connections & set(verdict["connections"])
            )
        ]
