"""Carries out a request to join a group, which may also resume a membership after a reconnection."""

from math import ceil
from typing import Final

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.groups.member import Outlet
from pubsub_udp.broker.groups.names import group_id, shared_client
from pubsub_udp.broker.groups.table import Group
from pubsub_udp.broker.membership import Membership
from pubsub_udp.broker.receipt import DONE, Answer
from pubsub_udp.broker.session import Session
from pubsub_udp.broker.subscribe_request import checked_filter, over_a_limit, subscribe
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.matching.names import check_group, check_topic
from pubsub_udp.wire.control import Code, Join

SOURCE_NUMBER: Final = 1  # A group's session has this one subscription.
LONGEST_EXPIRY: Final = 0xFFFF_FFFF


def add_membership(core: BrokerCore, session: Session, join: Join, now: float) -> Membership | Answer:
    """Return the client's membership, which is not yet in any group, or why it cannot have one."""
    request = join.subscribe
    if existing := core.subscriptions.of(session).get(request.subscription):
        existing.attach()
        return core.groups.memberships.get(existing) or (Code.INVALID, "its number is another subscription's")
    if refusal := over_a_limit(core, session, request):
        return refusal
    where = checked_filter(request)
    _check_options(join)
    subscription = core.subscriptions.add(session, request._replace(durable=""), where, now, is_member=True)
    return core.groups.add_membership(group_id(session, join, where), join, subscription)


def join_here(core: BrokerCore, membership: Membership, join: Join, now: float) -> Answer:
    """Put a client of this broker into its group here."""
    session = membership.session
    answer = join_group(core, membership.group_id, membership.id, session, join, membership, now)
    if answer == DONE:
        group = core.groups.by_id[membership.group_id]
        group.dispatcher.members[membership.id].prefetch = membership.prefetch
        if not join.group:  # As with any durable subscription, the newest client takes it over.
            core.groups.dismiss(group, now, but=membership)
            group.subscription.addressee = session.name
    return answer


def join_group(
    core: BrokerCore, id_: str, member_id: int, session: Session, join: Join, outlet: Outlet, now: float
) -> Answer:
    """Add a member to the group with this id, and open that group if need be."""
    request, groups = join.subscribe, core.groups
    group = groups.by_id.get(id_)
    is_successor = group and not request.standing_us and not (group.name and group.source.is_responsive(now))
    if group and is_successor and group.name == join.group:  # Nobody is left who chose the order.
        group.dispatcher.is_ordered = join.is_ordered
    if group and _conflict(group, member_id, session, join):
        if not request.standing_us:
            groups.release_durable(id_, takes_over=False, now=now)
        if (group := groups.by_id.get(id_)) and (conflict := _conflict(group, member_id, session, join)):
            return Code.INVALID, conflict
    if request.durable and (refusal := core.log.offsets.refusal(request, parse_filter(request.where))):
        return refusal
    client = shared_client(join.group) if join.group else session.name
    group = group or Group(id_, client, join, core.context, groups)
    group.session.quota, group.session.key = session.quota, session.key if request.durable else None
    request = request._replace(subscription=SOURCE_NUMBER, cursors=())
    if (
        core.log.is_persistent
        and not request.durable
        and not any(p.startswith("$") for p in request.patterns)
    ):
        grace = max(1, ceil(min(core.context.settings.grace, LONGEST_EXPIRY)))
        request = request._replace(durable=id_, expiry_s=grace)
    if (answer := subscribe(core, group.session, request, now, is_source=True)) == DONE:
        group.subscription = core.subscriptions.of(group.session)[SOURCE_NUMBER]
        group.subscription.addressee = None if join.group else group.subscription.addressee
        groups.by_id[id_] = group
        group.add(member_id, session.name, join, outlet)
    return answer


def _conflict(group: Group, member_id: int, session: Session, join: Join) -> str | None:
    """Return why the client cannot be in the group as it is, or None."""
    others = [each.client for each in group.dispatcher.members.values() if each.id != member_id]
    user = f"the group {group.name!r}" if group.name else repr(others[0] if others else group.session.name)
    # Only a new subscription takes over, or two clients would take it from each other for ever.
    may_not_take_over = not group.name and others and join.subscribe.standing_us
    if group.name != join.group or may_not_take_over:
        return f"the durable subscription {group.id!r} is in use by {user}"
    if group.dispatcher.is_ordered != join.is_ordered:
        order = "order by topic" if group.dispatcher.is_ordered else "no order"
        return f"{user} has {order}; give all its members the same --order (order=)"
    return None


def _check_options(join: Join) -> None:
    if join.group:
        check_group(join.group)
    if join.dead_letter:
        check_topic(join.dead_letter)
    if not join.max_unacked or not join.ack_timeout_ms:
        raise InvalidArgument("max_unacked and ack_timeout must be above 0")
