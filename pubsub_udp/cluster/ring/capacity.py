"""Exchanges reports on the members' disks, and decides whether this broker steps out for lack of room.

An owner takes a batch only if every replica of its topic has room for it. A member with a full disk steps
out only if a majority with clearly more room stays behind. Otherwise it stays, and the ring takes no
messages but lets them be read and deleted. A broker outside the ring joins only with room for its share.
"""

from typing import Final

from pubsub_udp.broker.log.message_log import MessageLog
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.cluster.ring.mesh import RingPeer
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.ring import CAPACITY, Capacity, View

UNLIMITED_ROOM: Final = 1 << 62
NOTABLE_CHANGE: Final = 1 / 8  # A figure is reported again once it has changed by this share.
REJOIN_MARGIN: Final = 1.25  # A broker that has stepped out needs this many times its share to rejoin.
BATCHES_AHEAD: Final = 4  # A broker counts as having room only if this many batches fit.
REPORT_WAIT: Final = 1.0  # seconds to wait for the members' capacities; earlier releases send none
FIRST_ABSENCE: Final = 2.0
LONGEST_ABSENCE: Final = 600.0


class Capacities:
    def __init__(self, log: MessageLog, membership: Membership) -> None:
        self.reports: dict[int, Capacity] = {}  # by broker
        self.shortfall: str | None = None  # why this broker is, or wants to be, outside the ring
        self._log = log
        self._reservations = log.state.storage.reservations
        self._membership = membership
        self._sent = self._own()
        self._awaits_reports_since = NEVER
        self._is_stepping_out = False
        self._absence = 0.0  # This grows with each stepping out, in case the share was guessed too low.
        self._stepped_out_at = -NEVER

    def send_to(self, peer: RingPeer) -> None:
        peer.send(Kind.CAPACITY, CAPACITY.encode(self._sent))

    def broadcast(self) -> None:
        """Report this broker's capacity if it has changed notably. Near a full disk, every change is."""
        own = self._own()
        if own != self._sent and any(
            abs(new - old) > NOTABLE_CHANGE * abs(old) for new, old in zip(own, self._sent, strict=True)
        ):
            self._sent = own
            for peer in self._membership.mesh.peers.values():
                self.send_to(peer)

    def on_report(self, broker: int, report: Capacity | None) -> None:
        """Take a broker's report, or with None forget it."""
        if report is None:
            self.reports.pop(broker, None)
        else:
            self.reports[broker] = report
        self._reservations.demand_elsewhere = max((each.demand for each in self.reports.values()), default=0)

    def must_stay_out(self, now: float) -> bool:
        view = self._membership.view
        if view is None or self._reservations.space.available == NEVER:
            return False
        if self._membership.is_member:
            self._is_stepping_out = self._reservations.is_short and self._others_have_room(view)
            self.shortfall = "its disk is nearly full" if self._is_stepping_out else None
            return self._is_stepping_out
        if self._is_stepping_out:
            is_recurring = now - self._stepped_out_at < 2 * LONGEST_ABSENCE
            self._absence = min(4 * self._absence, LONGEST_ABSENCE) if is_recurring else FIRST_ABSENCE
            self._is_stepping_out, self._stepped_out_at = False, now
        needed = self._share(view) * (REJOIN_MARGIN if self._absence else 1) + self._headroom
        if (missing := needed - self._reservations.left - self._reservations.space.used) > 0:
            self.shortfall = f"its disk lacks {missing / (1 << 20):,.1f} MiB for its share of the messages"
        elif now < self._stepped_out_at + self._absence:
            self.shortfall = "its disk was nearly full a moment ago"
        else:
            self.shortfall = None
        return self._awaits_reports(now) or self.shortfall is not None

    @property
    def _headroom(self) -> int:
        return BATCHES_AHEAD * max(self._reservations.demand, self._reservations.demand_elsewhere)

    def _own(self) -> Capacity:
        room, space = self._reservations, self._reservations.space
        used = space.used if self._log.has_store else self._log.state.logs.bytes
        return Capacity(int(min(room.left, UNLIMITED_ROOM)), space.reserve, used, room.demand)

    def _others_have_room(self, view: View) -> bool:
        """Return whether a majority would stay, with room for this broker's replicas and more messages."""
        needed = self._headroom + self._reservations.space.used // (
            2 if len(view.members) > view.copies else 8
        )
        peers, reports = self._membership.staying_peers, self.reports
        staying = [each for each in peers if each not in reports or reports[each].room > needed]
        return self._membership.is_quorum(staying)

    def _share(self, view: View) -> float:
        """Estimate how many bytes this broker would hold as one more member."""
        members = len(view.members)
        held = sum(self.reports[each].used for each in self._membership.member_ids if each in self.reports)
        return held / min(view.copies, members) * min(view.copies, members + 1) / (members + 1)

    def _awaits_reports(self, now: float) -> bool:
        if self._membership.statuses.keys() <= self.reports.keys():
            self._awaits_reports_since = NEVER
            return False
        self._awaits_reports_since = min(self._awaits_reports_since, now)
        return now < self._awaits_reports_since + REPORT_WAIT
