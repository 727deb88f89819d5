"""A `DemoNetwork` runs a case's brokers and clients in this process, and traces each broker."""

import json
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, Final

import trio

from pubsub_udp.cli.decisions import Event
from pubsub_udp.cli.topology.case import Case
from pubsub_udp.client.message import Message
from pubsub_udp.errors import PubSubError
from pubsub_udp.runtime.trio.broker import Broker
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.runtime.trio.connect import connect
from pubsub_udp.runtime.trio.subscription import Subscription
from pubsub_udp.wire.control import TRACE_TOPIC

PATIENCE: Final = 60.0
POLL_INTERVAL: Final = 0.005


class DemoNetwork:
    def __init__(self) -> None:
        self.brokers: dict[str, Broker] = {}
        self.clients: dict[str, Client] = {}
        self.traces: dict[str, Subscription] = {}

    def statuses(self) -> dict[str, dict[str, Any]]:
        return {name: self.brokers[name].status() for name in sorted(self.brokers)}

    async def until_all(self, holds: Callable[[dict[str, Any]], bool], what: str) -> None:
        with trio.move_on_after(PATIENCE):
            while True:
                await trio.sleep(POLL_INTERVAL)
                if all(holds(broker.status()) for broker in self.brokers.values()):
                    return
        raise PubSubError(f"the brokers did not {what} within {PATIENCE:g} s")

    async def decisions(self, topic: str, start: str) -> list[Event]:
        """Return the routing decisions of a step that began at the broker `start` and has been confirmed."""
        await self.until_all(
            lambda status: not any(client["queued_bytes"] for client in status["clients"]), "deliver"
        )
        events = {}
        for name, trace in self.traces.items():
            noted = (json.loads(message.payload) for message in take_all(trace))
            events[name] = deque(event for event in noted if event["topic"] == topic)
        return _in_hop_order(events, start)


@asynccontextmanager
async def open_demo_network(case: Case, routing: str, covering: bool) -> AsyncIterator[DemoNetwork]:
    network = DemoNetwork()
    links = len({frozenset(link) for link in case.links})
    settings: dict[str, Any] = {"routing": routing, "covering": covering, "rendezvous": case.rendezvous}
    async with AsyncExitStack() as stack:
        for name in case.brokers:
            peers = [
                network.brokers[each].address for each in case.neighbours(name) if each in network.brokers
            ]
            network.brokers[name] = await stack.enter_async_context(
                Broker("127.0.0.1:0", name=name, peers=peers, **settings)
            )
        await network.until_all(
            lambda status: status["network"]["ready"] and len(status["network"]["links"]) == links, "link up"
        )
        for name, broker in network.brokers.items():
            tracer = await stack.enter_async_context(connect(broker))
            network.traces[name] = await tracer.subscribe(TRACE_TOPIC)
        for name, party in case.clients.items():
            network.clients[name] = await stack.enter_async_context(
                connect(network.brokers[party.at], name=name)
            )
        yield network


def take_all(subscription: Subscription) -> list[Message]:
    messages = []
    with suppress(trio.WouldBlock):
        while True:
            messages.append(subscription.receive_nowait())
    return messages


def _in_hop_order(events: dict[str, deque[Event]], start: str) -> list[Event]:
    """Order the events hop by hop.

    On its way down from a rendezvous broker, a message may revisit a broker.
    """
    visits = Counter(each["to"] for some in events.values() for each in some if each["action"] == "forwarded")
    visits[start] += 1
    ordered, way = [], deque([start])
    while way:
        broker = way.popleft()
        visits[broker] -= 1
        while events[broker]:
            ordered.append(event := events[broker].popleft())
            if event["action"] == "forwarded":
                way.append(event["to"])
                if visits[broker]:
                    break
    return ordered + [event for rest in events.values() for event in rest]
