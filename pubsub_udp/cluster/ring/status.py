"""Makes the ring's part of a broker's status."""

from typing import Any

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.lazy_tables import LazyList, in_order
from pubsub_udp.cluster.links.link import LinkTable
from pubsub_udp.cluster.ring.epoch_state import EpochState
from pubsub_udp.cluster.ring.membership import Membership
from pubsub_udp.transport.node import format_address


def ring_row(core: BrokerCore, membership: Membership, state: EpochState | None) -> dict[str, Any]:
    logs, owned = core.log.state.logs.by_topic, core.log.state.open_logs

    def is_backed_up(topic: str) -> bool:
        return topic in logs and topic not in owned and bool(logs.peek(topic).head.exists)

    name = membership.own.name
    neighbours = state.placement.neighbours(name) if state and membership.is_member else (None, None)
    return {
        "members": [member.name for member in membership.members],
        "predecessor": neighbours[0],
        "successor": neighbours[1],
        "owned": LazyList(in_order(list(core.topics.by_name))),
        "backed_up": LazyList(in_order(list(logs), is_backed_up)),
        "epoch": state.view.epoch if state else 0,
        "copies": state.placement.copies if state else None,
        "restored": state is not None and membership.last_complete_epoch == state.view.epoch,
        "problem": core.context.placement.unavailable_reason(None),
    }


def peer_rows(membership: Membership, links: LinkTable) -> list[dict[str, Any]]:
    mesh, up = membership.mesh, {link.name for link in links.up}
    addresses: dict[str, str] = {}
    problems = {dial.name: dial.problem for dial in mesh.seeds if not dial.link}
    for member in [each for each in membership.members if each.name != membership.own.name]:
        dial = mesh.dial_of(member)
        addresses[member.name] = str(dial.destination) if dial else format_address((member.host, member.port))
        if dial and dial.problem:
            problems[member.name] = dial.problem
    for link in links.up:
        addresses[link.name] = format_address(link.connection.path.remote)
        problems[link.name] = links.problem_of(link)
    return [
        {
            "name": name,
            "up": name in up,
            "publications_sent": mesh.copied[name],
            "address": addresses.get(name),
            "problem": problems.get(name),
        }
        for name in addresses | problems
    ]
