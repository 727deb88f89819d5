"""What crossed from broker to broker: from a block of a stream, through the stream, to a topic's hop."""

from collections.abc import Sequence

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.grouping import fingerprint, groups
from pubsub_udp.analysis.histogram import Histogram
from pubsub_udp.analysis.parcels import Inbox, Key, Outbox
from pubsub_udp.analysis.spans import count_indices
from pubsub_udp.analysis.steps import link_tables, message_tables
from pubsub_udp.analysis.steps.message_tables import Carrier, HopCounts, HopTally, Part
from pubsub_udp.analysis.steps.routes import Routes
from pubsub_udp.analysis.steps.ways import UNSEEN, Parts, Ways, youngest_copies
from pubsub_udp.capture.columns import Column


def measure_hops(stream: int, forwards: Column, routes: Routes, ways: Ways, outbox: Outbox) -> None:
    route = routes.of(forwards)
    # On a link, `previous` is the publisher's, so it cannot tell what a batch that the capture lacks held.
    received = routes.received(forwards, route) & (forwards["age_ns"] >= 0)
    hop_of_forward, hop_of_arrival = routes["hop"][route], routes["hop"][ways.route]
    for hop in np.unique(hop_of_forward).tolist():
        own = hop_of_forward == hop
        timed = youngest_copies(ways.arrivals, np.flatnonzero(hop_of_arrival == hop))
        unsure = _send_delays(stream, hop, timed, ways, outbox)
        messages = _count(forwards[own & received])
        unacknowledged = _count(forwards[own]) - messages
        in_doubt = unacknowledged * bool(routes["has_holes"][route[own]].any())
        counts = HopCounts(
            messages, _count(forwards[own & forwards["resent"]]), unacknowledged, in_doubt, unsure
        )
        outbox.note(message_tables.STREAM_HOP_COUNTS, Key(stream), (hop, counts))


def _count(passages: Column) -> int:
    return count_indices(passages["first"], passages["last"])


def _send_delays(stream: int, hop: int, rows: Column, ways: Ways, outbox: Outbox) -> int:
    """Returns how many of the rows do not show their wait for a retransmission."""
    passages, before = ways.arrivals.take(rows), ways.before[rows]
    count = passages["last"] - passages["first"] + 1

    def send(chosen: Column, parts: Parts) -> None:
        for part, samples in parts.items():
            ns, weight = Histogram.of(samples, count[chosen])
            outbox.add(
                message_tables.STREAM_HOP_DELAYS,
                len(ns),
                owner=stream,
                hop=hop,
                part=part,
                ns=ns,
                weight=weight,
            )

    traced = before != UNSEEN
    parts, _ = ways.last_hop(passages[traced], before[traced])
    del parts[Part.QUEUE]
    send(traced, parts | {Part.WHOLE: np.sum(list(parts.values()), axis=0)})
    send(~traced, {Part.NETWORK: passages["delay_ns"][~traced]})
    sure = ~traced & passages["saw_departure"]
    send(sure, {Part.RETRANSMISSION: passages["resend_ns"][sure]})
    send(np.arange(len(rows)), {Part.AGE: ways.ages_ns(rows)})
    return int((~traced & ~sure).sum())


def send_to_hops(topic: str, carriers: Sequence[Carrier], inbox: Inbox, outbox: Outbox) -> None:
    """`inbox` is the stream's."""
    if not (counted := inbox.notes(message_tables.STREAM_HOP_COUNTS)):
        return
    hops = {hop.id: hop for hop in sorted((c.hop for c in carriers if c.hop), key=_addresses, reverse=True)}
    owners = {hop: fingerprint(f"{hop} {topic}") for hop in hops}
    last_seen = set(inbox.notes(message_tables.LAST_SEEN_HOPS))
    for hop, counts in counted:
        outbox.note(
            message_tables.HOP_TALLIES, Key(owners[hop]), HopTally(topic, hops[hop], counts, hop in last_seen)
        )
    for rows in groups(inbox.rows(message_tables.STREAM_HOP_DELAYS), "hop"):
        columns = {name: rows[name] for name in ("part", "ns", "weight")}
        outbox.add(message_tables.HOP_DELAYS, len(rows), owner=owners[int(rows["hop"][0])], **columns)


def _addresses(hop: link_tables.Hop) -> tuple[str, str]:
    return hop.src, hop.dst


def sum_up_hop(inbox: Inbox, outbox: Outbox) -> None:
    tallies, delays = inbox.notes(message_tables.HOP_TALLIES), inbox.rows(message_tables.HOP_DELAYS)
    total = HopCounts(*map(sum, zip(*(tally.counts for tally in tallies), strict=True)))
    times = {
        part: Histogram.from_rows(delays[delays["part"] == part]).summary_with_mean_ms() for part in Part
    }
    if total.unsure_resends and not times[Part.WHOLE]:
        times[Part.RETRANSMISSION] = None  # the rest are the messages that needed none
    parts = {name: times[Part[name.upper()]] for name in results.HOP_PARTS}
    row = {
        "topic": tallies[0].topic,
        **min((tally.hop for tally in tallies), key=_addresses)._asdict(),
        "messages": total.messages or None,
        "resent": total.resent,
        "unacknowledged": None if total.in_doubt else total.unacknowledged,
        "delay_ms": times[Part.WHOLE],
        "delay_parts_ms": parts if any(parts.values()) else None,
        "age_ms": times[Part.AGE],
        "leaves_capture": any(tally.leaves_capture for tally in tallies),
    }
    outbox.note(results.HOPS, inbox.key, row)
