"""Which view should follow the present one."""

from collections import Counter
from collections.abc import Mapping

from pubsub_udp.wire.ring import MemberStatus, PastView, RingMember, View


def wanted_members(view: View, standings: Mapping[int, MemberStatus], may_grow: bool) -> list[RingMember]:
    """`standings` are of this broker and those that it is linked to. All members must be linked to all."""
    current = {broker: each for broker, each in standings.items() if each[1:3] == (view.ring, view.epoch)}
    linked = {each.broker: standings[each.broker] for each in view.members if each.broker in standings}
    staying = {broker: each.member for broker, each in linked.items() if not each.leaving}
    while accused := Counter(
        other
        for broker in staying
        if broker in current
        for other in current[broker].unlinked
        if other in staying
    ):
        del staying[max(accused, key=lambda broker: (accused[broker], staying[broker].name))]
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
    # One at a time, since two that join together have no link to each other yet.
    joining = sorted(joiners)[:1] if may_grow and staying else []
    return sorted([*staying.values(), *joining]) or list(view.members)


def next_view(view: View, members: list[RingMember], complete: int) -> View:
    """`complete` is the latest epoch known to have had all its copies in place, so none before it matters."""
    past = [each for each in view.past if each.epoch >= complete]
    if past and list(past[-1].members) == list(view.members):
        past.pop()
    past.append(PastView(view.epoch, view.members))
    return View(view.ring, view.epoch + 1, view.copies, members, max(view.floor, complete), past)
