"""Says what the capture missed, or cannot show."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from pubsub_udp.analysis.figures import Report, capture_span, total
from pubsub_udp.analysis.output.findings.finding import Finding, Level
from pubsub_udp.analysis.wording import broker_name, duration, file_name, listed, share
from pubsub_udp.capture.protocols import REASSEMBLED_FRAGMENT, protocol_name
from pubsub_udp.text import counted, printable

_FILES_NAMED: Final = 3
_PORTS_NAMED: Final = 3
_BROKERS_NAMED: Final = 3
_SKIPPED_NAMED: Final = 5


def limit_findings(report: Report) -> Iterator[Finding]:
    yield from _no_traffic(report)
    yield from _file_problems(report)
    yield from _sealed(report)
    yield from _skipped(report)
    yield from _snap_length(report)
    yield from _missed(report)
    yield from _clocks(report)
    if unknowns := [*_unknown_on_links(report), *_unknown_on_topics(report), *_unknown_on_hops(report)]:
        yield Finding(Level.LIMIT, "The capture cannot show everything.", unknowns)


def _no_traffic(report: Report) -> Iterator[Finding]:
    if report["links"]:
        return
    frames, datagrams = (total(report["files"], name) for name in ("frames", "udp_datagrams"))
    details = [f"The capture has {counted(frames, 'frame')}, with {counted(datagrams, 'UDP datagram')}."]
    ports: Counter[int] = Counter()
    for file in report["files"]:
        ports.update({each["port"]: each["udp_datagrams"] for each in file["busiest_ports"]})
    if busiest := [str(port) for port, _ in ports.most_common(_PORTS_NAMED)]:
        details.append(
            f"Its busiest UDP {'port is' if len(busiest) == 1 else 'ports are'} {listed(busiest)}."
        )
    since_ns, until_ns = report["window"]["since_ns"], report["window"]["until_ns"]
    if span := capture_span(report):
        if since_ns is not None and since_ns > span.end_ns:
            details.append("It ends before the time given with --since.")
        if until_ns is not None and until_ns <= span.start_ns:
            details.append("It starts after the time given with --until.")
    when = "" if since_ns is None and until_ns is None else " in the time given"
    yield Finding(Level.LIMIT, f"No pubsub-udp traffic was found{when}, so nothing was measured.", details)


def _file_problems(report: Report) -> Iterator[Finding]:
    if damaged := [file for file in report["files"] if file["problem"]]:
        details = [
            f"{file_name(report, file['path'])}: {printable(file['problem'], is_name=True)}."
            for file in damaged[:_FILES_NAMED]
        ]
        files = f"{len(damaged):,} of {counted(len(report['files']), 'file')}"
        yield Finding(Level.LIMIT, f"{files} could not be read in full, or had a fault.", details)


def _sealed(report: Report) -> Iterator[Finding]:
    links = report["links"]
    if sealed := sum(bool(link["sealed"]) for link in links):
        yield Finding(
            Level.LIMIT,
            f"The traffic is sealed on {sealed:,} of {counted(len(links), 'link')}.",
            [
                "Loss, retransmissions and round trips need no key, and are as exact as without sealing.",
                "Names are encrypted, so clients appear by address, and topics as #NUMBER@CONNECTION.",
                "On a link to the first release, all messages of a batch count as old as its first.",
            ],
        )


def _skipped(report: Report) -> Iterator[Finding]:
    """Name the frames that gave no datagram. Reassembled fragments are left out, since they were read."""
    counts: Counter[str] = Counter()
    for file in report["files"]:
        counts.update({each["what"]: each["frames"] for each in file["skipped"] or ()})
    del counts[protocol_name(REASSEMBLED_FRAGMENT)]
    if skipped := counts.total():
        ranked = counts.most_common()
        kinds = [f"{what} ({frames:,})" for what, frames in ranked[:_SKIPPED_NAMED]]
        if others := ranked[_SKIPPED_NAMED:]:
            kinds.append(f"{counted(len(others), 'other kind')} ({sum(frames for _, frames in others):,})")
        frames = counted(total(report["files"], "frames"), "frame")
        yield Finding(
            Level.LIMIT,
            f"The analysis skipped {skipped:,} of {frames}, in which it could read no UDP datagram.",
            [f"By kind: {listed(kinds)}.", "Any pubsub-udp traffic in them is missing from the figures."],
        )


def _snap_length(report: Report) -> Iterator[Finding]:
    if report["links"] and (cut := total(report["files"], "cut_datagrams")):
        yield Finding(
            Level.LIMIT,
            f"The capture's snap length cut {counted(cut, 'datagram')} short.",
            [
                "The rest is unseen, so counts of messages and retransmissions are lower bounds.",
                "Loss stays exact if the cut leaves 54 bytes of UDP payload. tcpdump -s 0 keeps everything.",
            ],
        )


def _missed(report: Report) -> Iterator[Finding]:
    if missed := total(report["links"], "missed_by_capture"):
        part = share(missed, total(report["links"], "sent"))
        yield Finding(
            Level.LIMIT,
            f"The capture itself missed {counted(missed, 'datagram')} ({part}) that reached the receiver.",
            [
                "That is not loss, and is not counted as loss.",
                "But a datagram that was both missed and lost looks lost before the capture point.",
                "Check tcpdump's count of dropped packets, its buffer (-B) and its snap length (-s).",
            ],
        )


def _clocks(report: Report) -> Iterator[Finding]:
    clocks = [clock for clock in report["clocks"] if clock["offset_ms"] is not None]
    if not clocks:
        return
    clock = max(clocks, key=lambda clock: abs(clock["offset_ms"]))
    offset, doubt = clock["offset_ms"], clock["uncertainty_ms"] or 0
    file, reference = (file_name(report, clock[name]) for name in ("file", "reference"))
    if abs(offset) <= doubt:
        headline = f"The clocks of {file} and {reference} agree to within {duration(abs(offset) + doubt)}."
    else:
        headline = (
            f"The clock of {file} is {duration(abs(offset))} {'behind' if offset < 0 else 'ahead of'} "
            f"that of {reference}, give or take {duration(doubt)}."
        )
    details = [f"That is the largest of {len(clocks):,} offsets."] if len(clocks) > 1 else []
    fastest = max(clocks, key=lambda clock: abs(clock["drift_ppm"] or 0))
    if drift := fastest["drift_ppm"]:
        details.append(
            f"That is at the start. The clock of {file_name(report, fastest['file'])} then "
            f"{'gains' if drift > 0 else 'loses'} {duration(abs(drift) * 0.06)} a minute, which is taken out."
        )
    yield Finding(Level.NOTE, headline, [*details, "One-way delays rest on this estimate."])


def _unknown_on_links(report: Report) -> Iterator[str]:
    links = report["links"]
    classic = [link for link in links if link["dialect"] == "classic"]
    if unjudged := sum(link["lost"] is None and link["dialect"] != "classic" for link in links):
        yield f"Loss is unknown on {counted(unjudged, 'link')}, for lack of a readable ACK in the capture."
    if undecided := total(links, "undecided"):
        yield (
            f"Whether {counted(undecided, 'datagram')} ({share(undecided, total(links, 'sent'))}) "
            "arrived is undecided: no ACK in the capture tells."
        )
    if classic:
        yield (
            f"The classic dialect, on {counted(len(classic), 'link')}, numbers no datagrams: "
            "it hides duplicates and reordering, and a lost packet looks like a lost ACK."
        )


def _unknown_on_topics(report: Report) -> Iterator[str]:
    topics = report["topics"]
    if unheard := sum(topic["delivered"] is None for topic in topics):
        yield f"No subscriber's ACK was seen on {counted(unheard, 'topic')}, so deliveries there are unknown."
    if doubtful := sum(topic["delivered"] is not None and topic["undelivered"] is None for topic in topics):
        yield f"On {counted(doubtful, 'topic')} some deliveries are in doubt, so the count is a lower bound."
    if (unnamed := sum(topic["name"].startswith("#") for topic in topics)) > 1:
        yield (
            f"It lacks the names of {unnamed:,} topics. One topic may have a row for each connection, "
            "if its batches there never name their stream."
        )
    if untimed := sum(bool(topic["delivered"]) and not topic["latency_ms"] for topic in topics):
        yield f"Latency is unknown on {counted(untimed, 'topic')} with deliveries."


def _unknown_on_hops(report: Report) -> Iterator[str]:
    hops = report["hops"]
    if beyond := sorted({broker_name(hop, "dst") for hop in hops if hop["leaves_capture"]}):
        others = beyond[_BROKERS_NAMED:]
        names = listed(beyond[:_BROKERS_NAMED] + ([f"{len(others):,} more"] if others else []))
        yield f"Messages went on to {names}, whose subscribers it does not show."
        yield "Add every broker's capture, unless those are MQTT clients, which no capture shows."
    forwarded = {hop["topic"] for hop in hops}
    if remote := sum(topic["published"] is None and topic["name"] in forwarded for topic in report["topics"]):
        yield f"On {counted(remote, 'topic')} it lacks a publisher, so that count is unknown."
    if untimed := sum(hop["delay_ms"] is None for hop in hops):
        yield f"The delay of {counted(untimed, 'hop')} is unknown, since it lacks the way there."
