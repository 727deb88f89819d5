"""Why a broker can do nothing for the clients of a ring, in words for its operator."""

from pubsub_udp.cluster.ring.membership import Membership


def trouble_of(membership: Membership) -> str | None:
    view, name, peers = membership.view, membership.own.name, membership.peers
    if view is None:
        return "the broker has not joined a ring yet"
    if not membership.is_quorum(reachable := membership.reachable):
        cure = (
            "; the others have restarted empty, so restart the rest empty too" if membership.is_doomed else ""
        )
        return (
            f"the broker {name!r} reaches {len(reachable)} of the ring's {len(view.members)} members,"
            f" and a minority confirms nothing{cure}"
        )
    if not membership.is_member:
        unreached = ", ".join(each.name for each in view.members if each.broker not in peers)
        cause = f"; it has to reach all members, and does not reach {unreached}" if unreached else ""
        return f"the broker {name!r} is not a member of the ring at present{cause}"
    leaving = [each for each in reachable if each in peers and peers[each].leaving]
    if leaving and not membership.is_quorum(set(reachable).difference(leaving)):
        names = ", ".join(peers[each].member.name for each in leaving)
        return (
            f"a minority confirms nothing, and the other members stop or cannot write their stores: {names}"
        )
    return None
