"""`analyze --message` tells one message's story as text."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from pubsub_udp.analysis.figures import Report, Row
from pubsub_udp.analysis.output.verdicts import headline
from pubsub_udp.analysis.results import Cause
from pubsub_udp.analysis.wording import TimeFormatter, duration, frame_name, listed, quoted

_ACTIONS: Final = {
    "sent": "sent",
    "resent": "sent again",
    "repair copy": "sent as a repair copy",
    "repair symbol": "recoverable from a repair symbol",
}
_PARTS: Final = {
    "publisher_ms": "in the publisher",
    "flight_ms": "in flight",
    "queue_ms": "in network queues",
    "retransmission_ms": "waiting for resends",
    "broker_ms": "in the broker",
}
_NEGLIGIBLE: Final = 0.005  # of the latency


def story_lines(report: Report, story: Row) -> Iterator[str]:
    timeline = TimeFormatter(report)
    publisher = f", from {quoted(story['publisher'])}" if story["publisher"] else ""
    yield f"Message {story['index']} of topic {quoted(story['topic'])}{publisher}"
    lines = [(story["published_ns"], "published")] if story["published_ns"] else []
    steps = _joined(story["steps"])
    lines += zip((step["time_ns"] for step in steps), _steps(report, steps), strict=True)
    lines += [
        (each["received_ns"], _delivery(each) + _pause_after(each, story["verdicts"], timeline))
        for each in story["deliveries"]
    ]
    for time_ns, text in sorted(lines, key=lambda line: line[0]):
        yield f"{timeline.offset(time_ns):>10} s  {text}"
    reached = {each["subscriber"] for each in story["deliveries"]}
    tried = {
        step["client"] or step["dst"] for step in story["steps"] if step["from_listener"] and step["client"]
    }
    if unreached := sorted(tried - reached):
        yield f"The capture does not show it reaching {listed([*map(quoted, unreached)])}."
    elif not reached:
        yield "The capture does not show it reaching any subscriber. No capture shows MQTT clients."
    for verdict in story["verdicts"]:
        yield f"At that time: {headline(verdict)}. {verdict['text']}"
    if any(verdict["cause"] == Cause.BROKER_STALL for verdict in story["verdicts"]):
        yield "In a broker's own capture, the wait in its socket counts as time in network queues."


def _pause_after(delivery: Row, verdicts: Sequence[Row], timeline: TimeFormatter) -> str:
    """Say so if the subscriber was silent when the message came, since its program then got it later."""
    for verdict in verdicts:
        is_its_outage = (verdict["cause"], verdict["client"]) == (Cause.OUTAGE, delivery["subscriber"])
        if is_its_outage and verdict["start_ns"] <= delivery["received_ns"] < verdict["end_ns"]:
            return f". That is at its socket, and it was silent until {timeline.offset(verdict['end_ns'])} s"
    return ""


def _joined(steps: Sequence[Row]) -> list[Row]:
    """Make one step of a batch's fragments that crossed a link one after another, with the same fate."""
    joined: list[dict[str, Any]] = []
    latest: dict[tuple[str, bool], dict[str, Any]] = {}
    for step in steps:
        before = latest.get(link := (step["connection"], step["from_listener"]))
        is_next = before and before["bytes"] and step["bytes"] and before["bytes"][1] == step["bytes"][0]
        if before and is_next and all(before[name] == step[name] for name in ("kind", "fate")):
            before |= {name: step[name] for name in ("ack_file", "ack_frame")}
            before |= {"bytes": [before["bytes"][0], step["bytes"][1]], "further": before["further"] + 1}
        else:
            joined.append({**step, "further": 0})
            latest[link] = joined[-1]
    return list(joined)


def _steps(report: Report, steps: Sequence[Row]) -> Iterator[str]:
    begun = set()
    for step in steps:
        frame, client = frame_name(report, step["file"], step["frame"]), step["client"]
        frame += f" and {step['further']:,} more" if step["further"] else ""
        way = "from {} to {}".format(
            *(
                f"broker {quoted(name)}" if (name := step[f"{end}_broker"]) else step[end]
                for end in ("src", "dst")
            )
        )
        if client:
            way = (
                f"from the broker to {quoted(client)}"
                if step["from_listener"]
                else f"from {quoted(client)} to the broker"
            )
        if step["kind"] == "gap":
            yield f"frame {frame}: given up on the way {way}, with the reason {step['reason']}"
            continue
        part = f", bytes {step['bytes'][0]:,} to {step['bytes'][1]:,} of its batch" if step["bytes"] else ""
        part += "" if client else f", when its batch was {duration(step['age_ms'])} old"
        fate = {"arrived": "arrived", "lost": "lost"}.get(step["fate"], "never acknowledged")
        if step["ack_frame"]:
            fate += f" (ACK in frame {frame_name(report, step['ack_file'], step['ack_frame'])})"
        is_first = (link := (step["connection"], step["from_listener"])) not in begun
        missing = "; its first sending is not in the capture" * (is_first and step["kind"] != "sent")
        begun.add(link)
        yield f"frame {frame}: {_ACTIONS[step['kind']]} {way}{part}; {fate}{missing}"


def _delivery(delivery: Row) -> str:
    text, latency_ms = f"reached {quoted(delivery['subscriber'])}", delivery["latency_ms"]
    if latency_ms is None:
        return text
    text += f" after {duration(latency_ms)}"
    if delivery["latency_high_ms"] is not None:
        text += f" ({duration(delivery['latency_low_ms'])} to {duration(delivery['latency_high_ms'])})"
    parts = [
        f"{duration(ms)} {words}"
        for name, words in _PARTS.items()
        if (ms := delivery[name] or 0) > _NEGLIGIBLE * latency_ms
    ]
    return f"{text}: {listed(parts)}" if parts else text
