"""Carries out a request to join a group, which may also resume a membership after a reconnection."""

from math import ceil
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.groups.member import Outlet
from pubsub_udp.broker.groups.names import group_id, is_derived_id, shared_client
from pubsub_udp.broker.groups.table import UNKNOWN_CLIENT, Group
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscribe_request import checked_filter, in_use, over_a_limit, subscribe
from pubsub_udp.broker.subscription import Subscription
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_group, check_topic
from pubsub_udp.wire.control import Code, Join

SOURCE_NUMBER: Final = 1  # A group's session has this one subscription.
LONGEST_EXPIRY: Final = 0xFFFF_FFFF


def add_membership(core: BrokerCore, session: Session, join: Join, now: float) -> Membership | Answer:
    """Return the client's membership, which is not yet in any group, or why it cannot have one."""
    request = join.subscribe
    existing = core.subscriptions.of(session).get(request.subscription)
    if existing is None and (refusal := over_a_limit(core, session, request)):
        return refusal
    where = checked_filter(request)
    _check_options(join)
    id_ = group_id(session, join, where)
    if existing is None:
        added = core.subscriptions.add(session, request._replace(durable=""), where, now, is_member=True)
        return core.groups.add_membership(id_, join, added)
    membership = core.groups.memberships.get(existing)
    if not (membership and membership.group_id == id_ and _selects_the_same(existing, join)):
        return Code.INVALID, "its number is another subscription's"
    existing.attach()
    return membership


def join_here(core: BrokerCore, membership: Membership, join: Join, now: float) -> Answer:
    """Put a client of this broker into its group here."""
    session = membership.session
    answer = join_group(core, membership.group_id, membership.id, session, join, membership, now)
    if answer == DONE:
        group = core.groups.by_id[membership.group_id]
        group.dispatcher.members[membership.id].prefetch = membership.prefetch
        if not join.group:  # As with any durable subscription, the newest client takes it over.
            core.groups.dismiss(group, now, keep=membership)
            group.subscription.addressee = session.name
    return answer


def join_group(
    core: BrokerCore, id_: str, member_id: int, session: Session, join: Join, outlet: Outlet, now: float
) -> Answer:
    """Add a member to the group with this id, and open that group if need be."""
    request, groups = join.subscribe, core.groups
    if refusal := _make_way(core, id_, member_id, join, now):
        return refusal
    group = groups.by_id.get(id_)
    client = shared_client(join.group) if join.group else session.name
    grace = max(1, ceil(min(core.context.settings.grace, LONGEST_EXPIRY)))
    if group is None:
        group = Group(id_, client, member_id, join, core.context, groups)
        record = (
            core.log.offsets.record_of(id_)
            if is_derived_id(id_) and core.log.offsets.is_shared(id_)
            else None
        )
        if record and record.expiry_s > grace:
            group.absent[UNKNOWN_CLIENT] = now + record.expiry_s
    group.session.quota, group.session.key = session.quota, session.key if request.durable else None
    request = request._replace(subscription=SOURCE_NUMBER, cursors=())
    if member_id != group.founder:  # A ring would take it for the founder's request, and send the past again.
        request = request._replace(history=0, since_us=None)
    if (
        core.log.is_persistent
        and not request.durable
        and not any(p.startswith("$") for p in request.patterns)
    ):
        expiry = max(grace, request.expiry_s, int(group.longest_expiry(now)))
        request = request._replace(durable=id_, expiry_s=expiry)
    if (answer := subscribe(core, group.session, request, now, is_source=True)) == DONE:
        group.subscription = core.subscriptions.of(group.session)[SOURCE_NUMBER]
        group.subscription.addressee = None if join.group else group.subscription.addressee
        if join.group and id_ not in groups.by_id:
            _warn_of_namesake(core, join)
        groups.by_id[id_], group.dispatcher.is_ordered = group, join.is_ordered
        group.add(member_id, session.name, join, outlet)
    return answer


def _make_way(core: BrokerCore, id_: str, member_id: int, join: Join, now: float) -> Answer | None:
    """Close another group that has the durable subscription and is not in use, or return why not to join."""
    request = join.subscribe
    if request.durable and (refusal := core.log.offsets.refusal(request, parse_filter(request.where))):
        return refusal
    is_new = not request.standing_us
    if is_new and (group := core.groups.by_id.get(id_)) and group.name != join.group:
        core.groups.release_durable(id_, takes_over=False, now=now)
    if (group := core.groups.by_id.get(id_)) is None:
        return None
    others = [each.client for each in group.dispatcher.members.values() if each.id != member_id]
    user = f"the group {group.name!r}" if group.name else repr(others[0] if others else group.session.name)
    # Only a new subscription takes over, or two clients would take it from each other for ever.
    if group.name != join.group or (others and not group.name and not is_new):
        return Code.INVALID, in_use(id_, user)
    # A successor may choose another order, since nobody is left who relies on the old one.
    is_successor = is_new and not (group.name and group.source.is_responsive(now))
    if group.dispatcher.is_ordered != join.is_ordered and not is_successor:
        order = "order by topic" if group.dispatcher.is_ordered else "no order"
        return Code.INVALID, f"{user} has {order}; give all its members the same --order (order=)"
    return None


def _warn_of_namesake(core: BrokerCore, join: Join) -> None:
    groups = core.groups.by_id.values()
    if any(each.name == join.group and _selects_the_same(each.subscription, join) for each in groups):
        text = "there are two groups %r, and each gets every message; give all members the same durable name"
        core.context.logger.warning(text, join.group)


def _selects_the_same(subscription: Subscription, join: Join) -> bool:
    where = str(parse_filter(join.subscribe.where))
    return subscription.patterns.keys() == set(join.subscribe.patterns) and str(subscription.where) == where


def _check_options(join: Join) -> None:
    if is_derived_id(join.subscribe.durable):
        raise InvalidArgument("that durable name is one that the broker gives to a group")
    if join.group:
        check_group(join.group)
    if join.dead_letter:
        check_topic(join.dead_letter)
    if not join.max_unacked or not join.ack_timeout_ms:
        raise InvalidArgument("max_unacked and ack_timeout must be above 0")
