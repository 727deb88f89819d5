"""Puts the verdicts into the words that the terminal and the HTML report share."""

from typing import Final

from pubsub_udp.analysis.figures import Report, Row, member, total
from pubsub_udp.analysis.wording import TimeFormatter, duration, frame_name, quoted, were
from pubsub_udp.text import counted

_A_FEW: Final = 8  # datagrams
_OLD_MS: Final = 2000


def headline(verdict: Row) -> str:
    """Return the cause and whose it is, such as `Queue: "probe-7", to broker`."""
    party = quoted(verdict["client"]) if verdict["client"] else f"broker {quoted(verdict['broker'])}"
    if verdict["between_brokers"]:
        party = f"between brokers {quoted(verdict['link'])}"
    direction = {None: "", "both": ", both ways"}.get(verdict["direction"], f", {verdict['direction']}")
    return f"{verdict['cause'].capitalize()}: {party}{direction}"


def extent(verdict: Row, timeline: TimeFormatter) -> str:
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


def _is_out_of_sight(link: Row) -> bool:
    """Return whether the capture lacks the link's ACKs, and so the opposite direction."""
    return bool(link["dialect"] != "classic" and link["lost"] is None and (link["sent"] or 0) > _A_FEW)


def all_clear(report: Report) -> tuple[bool, str]:
    """Return, for a report without verdicts, whether it is healthy, and one line that says so."""
    if not any(link["dialect"] != "classic" for link in report["links"]):
        what = (
            "only the classic dialect, which shows too little" if report["links"] else "no pubsub-udp traffic"
        )
        return False, f"No verdict: the capture has {what}."
    if unjudged := sum(map(_is_out_of_sight, report["links"])):
        return (
            False,
            f"No verdict: the capture lacks a direction of {counted(unjudged, 'connection')}. Capture both.",
        )
    if lacking := total(report["subscribers"], "undelivered"):
        return (
            False,
            f"No link or node is at fault, but {counted(lacking, 'message')} did not arrive: see the events.",
        )
    if (
        latency_ms := max((member(row, "latency_ms", "p99") or 0 for row in report["subscribers"]), default=0)
    ) > _OLD_MS:
        why = "They were history, or had waited since before the capture or on a link that it lacks."
        return False, f"No incident shows, but some messages were {duration(latency_ms)} old. {why}"
    return True, "Healthy: no link, client or broker had an incident above the thresholds."
