"""Decides whether this broker can serve the ring's clients, and if not, says why in an operator's words."""

from typing import Final

from pubsub_udp.cluster.ring.membership import Membership

NOT_JOINED: Final = "the broker has not joined a ring yet"
CHANGING: Final = "the ring is changing"


def membership_problem(membership: Membership, has_epoch_begun: bool) -> str | None:
    view, name, statuses = membership.view, membership.own.name, membership.statuses
    if view is None:
        return NOT_JOINED
    if not membership.is_quorum(reachable := membership.reachable):
        cure = "; the others have restarted empty, so restart the rest empty too"
        return (
            f"the broker {name!r} reaches {len(reachable)} of the ring's {len(view.members)} members,"
            f" and a minority confirms nothing{cure if membership.has_lost_majority else ''}"
        )
    if not membership.is_member:
        unreached = ", ".join(each.name for each in view.members if each.broker not in statuses)
        cause = f"; it has to reach all members, and does not reach {unreached}" if unreached else ""
        return f"the broker {name!r} is not a member of the ring at present{cause}"
    leaving = [each for each in reachable if each in statuses and statuses[each].leaving]
    if leaving and not membership.is_quorum(set(reachable).difference(leaving)):
        names = ", ".join(statuses[each].member.name for each in leaving)
        return (
            f"a minority confirms nothing, and the other members stop or cannot write their stores: {names}"
        )
    return None if has_epoch_begun else CHANGING
