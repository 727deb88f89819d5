"""Finds when a broker had to wait for a subscriber's credit.

A capture that starts late, or is sealed, cannot add up exactly what a channel has spent. So this goes by what
the two ends do. The channel falls idle although its next record is ready, the subscriber sends a CREDIT
while nothing is reaching it, and that record leaves at once. One that keeps up sends its CREDITs as records
arrive. One that has stopped altogether sends no further CREDIT, although it is sent about as much as
its last one added to the limit.
"""

from collections.abc import Iterator
from typing import Final

import numpy as np

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group
from pubsub_udp.analysis.keys import groups
from pubsub_udp.analysis.stages import client_tables
from pubsub_udp.analysis.stages.client_tables import Connection
from pubsub_udp.analysis.stages.reassembly import Records
from pubsub_udp.capture.columns import Column

_SHORTEST_PAUSE_NS: Final = 20_000_000
_OLD_NS: Final = 2 * 10**9  # a record of this age may have waited, even if the one before it is as old
_REACTION_NS: Final = 30_000_000  # A broker sends the next record within this time of getting a CREDIT.
_JITTER: Final = 0.15  # a share of a round trip
_RECORD_OVERHEAD: Final = 128  # The protocol charges each record this much credit beyond its size.
_LEAST_GAIN: Final = 32 << 10  # half of a channel's first credit
_OVERDUE: Final = 0.7  # A CREDIT is overdue once this share of the last one's increase is spent.
_SAMPLED_COSTS: Final = (_OVERDUE * _LEAST_GAIN * 1.2 ** np.arange(31)).astype(np.int64)  # up to 6 MB
_PATIENCE_NS: Final = 10**9

_Wait = tuple[int, int, int, int, int, int, bool]  # a row of CREDIT_WAITS


def write_pauses(records: Records, connection: int, channel_id: int, output: Collector) -> None:
    """Tell the connection where one block of a channel to a subscriber paused, and how it ended."""
    sent_ns, age_ns = records.first_sent_ns, records.age_ns - records.resend_ns
    after = np.flatnonzero(sent_ns[1:] - records.handed_on_ns[:-1] >= _SHORTEST_PAUSE_NS) + 1
    after = after[(records.sequence[after] >= 0) & records.complete[after - 1] & records.saw_departure[after]]
    has_aged = 2 * (age_ns[after] - age_ns[after - 1]) >= sent_ns[after] - sent_ns[after - 1]
    # A channel's name is repeated just before a batch, and is always new.
    batch_age_ns = np.maximum(age_ns[after], age_ns.take(after + 1, mode="clip") * (age_ns[after] == 0))
    is_kept = (
        has_aged | (batch_age_ns >= _OLD_NS) | (batch_age_ns > np.maximum(age_ns[after], age_ns[after - 1]))
    )
    pauses = {
        "channel_id": np.full(np.count_nonzero(is_kept), channel_id),
        "start_ns": records.handed_on_ns[after - 1][is_kept],
        "end_ns": sent_ns[after][is_kept],
        "age_ns": batch_age_ns[is_kept],
    }
    output.write_array(client_tables.PAUSES, (connection,), pauses)

    spent = np.cumsum(records.size[::-1].astype(np.int64) + _RECORD_OVERHEAD)
    places = np.unique(np.searchsorted(spent, [0, *_SAMPLED_COSTS[spent[-1] >= _SAMPLED_COSTS]]))
    spending = client_tables.SPENDING.of(
        len(places),
        channel_id=channel_id,
        time_ns=sent_ns[::-1][places],
        cost=spent[places] - spent[0] * (places > 0),
        last_ns=sent_ns[-1],
    )
    output.write_array(client_tables.SPENDING, (connection,), spending)


def write_credit_waits(
    group: Group, connection: Connection, half_rtts_ns: tuple[int, int], output: Collector
) -> None:
    """Write the periods in which the broker waited for this connection's credit.

    `half_rtts_ns` are from the capture point to the broker and back, and to the subscriber and back."""
    credits = np.sort(group.array(client_tables.CREDITS), order=["time_ns", "frame"])
    by_channel = {int(own["channel_id"][0]): own for own in groups(credits, "channel_id")}
    waits: list[_Wait] = []
    for pauses in groups(group.array(client_tables.PAUSES), "channel_id"):
        if (own := by_channel.get(int(pauses["channel_id"][0]))) is not None:
            waits += _ended_by_credit(pauses, own, connection, *half_rtts_ns)
    ended = set(group.rows(client_tables.ENDED_CHANNEL_IDS))
    for spending in groups(group.array(client_tables.SPENDING), "channel_id"):
        if (channel_id := int(spending["channel_id"][0])) not in ended:
            waits += _never_ended(spending, by_channel.get(channel_id, credits[:0]), connection)
    rows = np.array(waits, client_tables.CREDIT_WAITS.dtype)
    output.write_array(client_tables.CREDIT_WAITS, (connection.identity.client,), rows)


def _ended_by_credit(
    pauses: Column, credits: Column, connection: Connection, to_broker_ns: int, to_client_ns: int
) -> Iterator[_Wait]:
    pauses = np.sort(pauses, order="start_ns")
    place = np.searchsorted(credits["time_ns"], pauses["end_ns"] - to_broker_ns // 2, side="right") - 1
    credit = credits[place]
    is_cause = (place >= 0) & (pauses["end_ns"] - credit["time_ns"] <= 1.5 * to_broker_ns + _REACTION_NS)
    # A record that passed the capture point at this time reached the subscriber as it gave the credit.
    given_ns = credit["time_ns"] - to_client_ns
    margin_ns = _SHORTEST_PAUSE_NS // 2 + round(_JITTER * to_client_ns)
    idle = np.searchsorted(pauses["start_ns"], given_ns - margin_ns) - 1
    is_late = (idle >= 0) & (given_ns <= pauses["end_ns"][idle] - round(_JITTER * to_client_ns))
    for pause, its in zip(
        pauses[is_cause & is_late].tolist(), credit[is_cause & is_late].tolist(), strict=True
    ):
        (_, start_ns, end_ns, age_ns), (*_, flow, frame) = pause, its
        yield connection.identity.listener, start_ns, end_ns, age_ns, flow, frame, False


def _never_ended(spending: Column, credits: Column, connection: Connection) -> Iterator[_Wait]:
    last_ns, end_ns = int(spending["last_ns"].max()), connection.closed_ns or connection.last_ns
    if end_ns - last_ns < _PATIENCE_NS + 2 * (connection.flight_ns or 0):
        return
    limits = np.unique(credits["limit"])
    if len(limits) and not limits[-1]:  # Sealing hides the limits.
        return
    gain = max(_LEAST_GAIN, int(np.diff(limits, prepend=2 * _LEAST_GAIN)[-1]) if len(limits) else 0)
    since_ns, flow, frame = credits[["time_ns", "flow", "frame"]][-1].tolist() if len(credits) else (0, 0, 0)
    is_unpaid = (spending["last_ns"] == last_ns) & (spending["time_ns"] >= since_ns)
    if (spending["cost"][is_unpaid] >= _OVERDUE * gain).any():
        yield connection.identity.listener, last_ns, end_ns, end_ns - last_ns, flow, frame, True
