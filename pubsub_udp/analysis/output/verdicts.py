"""The verdicts in words, which the terminal and the HTML report share."""

from typing import Final

from pubsub_udp.analysis.output.figures import Report, Row, total
from pubsub_udp.analysis.output.wording import Timeline, frame_name, quoted, were
from pubsub_udp.text import counted

_WHAT_IS_JUDGED: Final = "loss, queue, outage, stall, distance or slow subscriber"


def headline(verdict: Row) -> str:
    """Return the cause and whose it is, such as `Queue: "probe-7", to broker`."""
    party = quoted(verdict["client"]) if verdict["client"] else f"broker {quoted(verdict['broker'])}"
    if verdict["between_brokers"]:
        party = f"between brokers {quoted(verdict['link'])}"
    direction = {None: "", "both": ", both ways"}.get(verdict["direction"], f", {verdict['direction']}")
    return f"{verdict['cause'].capitalize()}: {party}{direction}"


def extent(verdict: Row, timeline: Timeline) -> str:
    """Return when it happened, and what it did to messages."""
    period, lacking = timeline.period(verdict["start_ns"], verdict["end_ns"]), verdict["undelivered"]
    late = verdict["messages"] - lacking
    effects = [
        *[f"{counted(lacking, 'message')} did not arrive"] * bool(lacking),
        *[f"{counted(late, 'message')} {were(late)} delayed"] * bool(late),
    ]
    return (
        f"{period[0].upper()}{period[1:]},"
        f" {' and '.join(effects) or 'no message in the capture was delayed'}."
    )


def evidence(report: Report, verdict: Row) -> str:
    return "; ".join(
        f"{frame_name(report, each['file'], each['frame'])} ({each['what']})" for each in verdict["evidence"]
    )


def all_clear(report: Report) -> tuple[bool, str]:
    """Return, for a report without verdicts, whether it is healthy, and one line that says so."""
    if not any(link["dialect"] != "classic" for link in report["links"]):
        what = (
            "only the classic dialect, which shows too little" if report["links"] else "no pubsub-udp traffic"
        )
        return False, f"No verdict: the capture has {what}."
    if all(link["lost"] is None for link in report["links"]):
        return False, "No verdict: the capture has no ACKs. Capture both directions."
    if lacking := total(report["subscribers"], "undelivered"):
        return (
            False,
            f"No link or node is at fault, but {counted(lacking, 'message')} did not arrive: see the events.",
        )
    return True, f"Healthy: no {_WHAT_IS_JUDGED} above the thresholds."
