"""Chooses who founds the first view of a ring, and which view should follow the present one."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Final

from pubsub_udp.wire.ring import FounderCandidate, MemberStatus, PastView, RingMember, View

MAX_HOPS: Final = 32  # This lets the candidacy of a broker that has died fade.
# These are the ranks of a candidate. The lowest wins.
UNSURE: Final = 0  # One of its seeds has not answered, and may have a ring, so nobody founds one.
HAS_NO_SEEDS: Final = 1
HAS_SEEDS: Final = 2


def best_founder(own: FounderCandidate, others: Iterable[FounderCandidate]) -> FounderCandidate:
    valid = [each for each in others if each.hops < MAX_HOPS and each.name != own.name]
    if own.rank == HAS_NO_SEEDS:  # It was started as the first, so it waits for nobody's seeds.
        valid = [each for each in valid if each.rank != UNSURE]
    return min([own, *(each._replace(hops=each.hops + 1) for each in valid)])


def wanted_members(view: View, statuses: Mapping[int, MemberStatus], may_grow: bool) -> list[RingMember]:
    """Choose members that are all linked to each other, from the statuses of this broker and its peers."""
    current = {broker: each for broker, each in statuses.items() if each[1:3] == (view.ring, view.epoch)}
    linked = {each.broker: statuses[each.broker] for each in view.members if each.broker in statuses}
    staying = {broker: each.member for broker, each in linked.items() if not each.leaving}
    while unreached := Counter(
        other
        for broker in staying
        if broker in current
        for other in current[broker].unlinked
        if other in staying
    ):
        del staying[max(unreached, key=lambda broker: (unreached[broker], staying[broker].name))]
    names = {member.name for member in staying.values()}
    joiners = [
        each.member
        for broker, each in current.items()
        if broker not in linked
        and not each.leaving
        and each.member.host
        and each.member.name not in names
        and staying.keys().isdisjoint(each.unlinked)
    ]
    # Brokers join one at a time, since two newcomers have no link to each other yet.
    joining = sorted(joiners)[:1] if may_grow and staying else []
    return sorted([*staying.values(), *joining]) or list(view.members)


def next_view(view: View, members: list[RingMember], complete: int) -> View:
    """Build the next view. It lists the past ones back to `complete`, when all replicas were in sync."""
    past = [each for each in view.past if each.epoch >= complete]
    if past and list(past[-1].members) == list(view.members):
        past.pop()
    past.append(PastView(view.epoch, view.members))
    return View(view.ring, view.epoch + 1, view.copies, members, max(view.floor, complete), past)
