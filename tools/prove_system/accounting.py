"""The accounting holds each subscriber's journal against those of the publishers.

A subscriber is owed every message whose `publish` began after it had subscribed. A group counts as one
subscriber, and so does a durable subscription through the lives of its process. Each visit counts alone, and
is owed each topic's messages up to the last that it took.

A message that is owed must have been received, or have failed at its publisher, or be covered by a gap, or
have been inside `publish` when its publisher was killed. A gap needs a fault that excuses it.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from tools.prove_system.faults import Fault
from tools.prove_system.journal import PATTERN, RUN, Event
from tools.prove_system.plan import GRACE, Client, System

OUTCOMES: Final = ("received", "in a gap", "failed", "in doubt", "lost")
IN_FLIGHT: Final = 20  # A fault can take messages that were published so many seconds before it.
# A metered client may need a keep-alive to notice a fault. A later outage holds the report up further.
REPORTED_WITHIN: Final = GRACE + 60


@dataclass
class Publication:
    publisher: Client
    topic: str
    number: int
    time: float
    state: str = "publishing"


@dataclass
class Account:
    counts: Counter[str] = field(default_factory=Counter)
    complaints: list[str] = field(default_factory=list)


class Accounting:
    def __init__(
        self, system: System, journals: Mapping[str, Sequence[Event]], faults: Sequence[Fault]
    ) -> None:
        self.publications: dict[tuple[str, int | None], Publication] = {}
        self.accounts: dict[str, Account] = defaultdict(Account)
        brokers = {each.name for each in system.brokers}
        self._excuses = [
            each
            for each in faults
            if each.kind == "long cut" or (each.kind == "kill" and each.target in brokers)
        ]
        network = brokers | {each.name for each in system.links}
        self._outages = [each for each in faults if each.target in network]
        self._by_topic: dict[str, list[Publication]] = defaultdict(list)
        for client in system.clients:
            self._read_publications(client, journals[client.name])
        for client, events in _subscriptions(system, journals):
            account = self.accounts[client.group or client.name]
            received = self._check_deliveries(client, events, account)
            self._check_owed(client, events, received, account)
        for account in self.accounts.values():
            if not account.counts["received"]:
                account.complaints.append("received nothing")

    @property
    def complaints(self) -> list[str]:
        return [f"{name} {text}" for name, account in self.accounts.items() for text in account.complaints]

    def _read_publications(self, client: Client, events: Sequence[Event]) -> None:
        for event in events:
            if event.kind == "publishing":
                publication = Publication(client, event.topic, event.number or 0, event.time)
                self.publications[event.topic, event.number] = publication
                self._by_topic[event.topic].append(publication)
            elif event.kind in ("published", "failed"):
                self.publications[event.topic, event.number].state = event.kind

    def _check_deliveries(
        self, client: Client, events: Sequence[Event], account: Account
    ) -> set[tuple[str, int]]:
        """Check that messages came in order and once where that is promised, and return those that came."""
        last_run: dict[tuple[str, int], int] = {}  # This has the subscriber's run that last got each message.
        highest: dict[tuple[str, int], int] = {}
        for event in events:
            if event.kind not in ("received", "damaged"):
                continue
            sent = self.publications.get((event.topic, event.number))
            if sent is None or event.kind == "damaged":
                account.complaints.append(
                    f"got {event.topic} {event.number}, which nobody published like that"
                )
                continue
            key = sent.topic, sent.number
            # Only a spool keeps the order from one run of a publisher to the next.
            stream = sent.topic, 0 if sent.publisher.has_spool else sent.number // RUN
            if key in last_run:
                account.counts["repeats"] += 1
                is_at_least_once = client.group or min(client.qos, sent.publisher.qos) < 2
                if not is_at_least_once and last_run[key] == event.run:
                    account.complaints.append(f"got {sent.topic} {sent.number} twice")
            elif sent.number < highest.get(stream, 0) and not client.group:
                account.complaints.append(f"got {sent.topic} {sent.number} after {highest[stream]}")
            last_run[key] = event.run
            highest[stream] = max(sent.number, highest.get(stream, 0))
        return set(last_run)

    def _check_owed(
        self, client: Client, events: Sequence[Event], received: set[tuple[str, int]], account: Account
    ) -> None:
        gaps = []
        for event in (each for each in events if each.kind == "gap"):
            account.counts["gaps"] += 1
            causes = [each for each in self._excuses if self._may_be_reported_at(each, event.time)]
            if client.may_have_gaps and causes:
                gaps.append(_ExcusedGap(event, causes))
            else:
                account.complaints.append(
                    f"had the gap {event.text!r} on {event.topic}, which no fault excuses"
                )
        gaps.sort(key=lambda gap: gap.room)
        for sent in self._owed(client, events, received):
            if (sent.topic, sent.number) in received:
                outcome = "received"
            elif sent.state != "published":
                outcome = "failed" if sent.state == "failed" else "in doubt"
            elif any(gap.take(sent) for gap in gaps):
                outcome = "in a gap"
            else:
                outcome = "lost"
                account.complaints.append(f"never got {sent.topic} {sent.number}, and no gap covers it")
            account.counts[outcome] += 1

    def _may_be_reported_at(self, fault: Fault, time: float) -> bool:
        later = (each for each in self._outages if fault.end <= each.start < time)
        held_up = sum(min(each.end, time) - each.start for each in later)
        return fault.start <= time <= fault.end + REPORTED_WITHIN + held_up

    def _owed(
        self, client: Client, events: Sequence[Event], received: set[tuple[str, int]]
    ) -> Iterator[Publication]:
        start = min((each.time for each in events if each.kind == "subscribed"), default=math.inf)
        last_taken = dict(sorted(received)) if client.is_visitor else {}
        for topic, publications in self._by_topic.items():
            for index in range(
                bisect_left(publications, start, key=lambda each: each.time), len(publications)
            ):
                if client.is_visitor and publications[index].number > last_taken.get(topic, 0):
                    break
                yield publications[index]


class _ExcusedGap:
    """It covers earlier messages of its topic from the time of its causes, and no more than its count."""

    def __init__(self, event: Event, causes: Sequence[Fault]) -> None:
        self.room = math.inf if event.number is None else event.number
        self._event = event
        self._earliest = min(each.start for each in causes) - IN_FLIGHT

    def take(self, sent: Publication) -> bool:
        is_in_time = self._earliest <= sent.time <= self._event.time
        if self.room and is_in_time and self._event.topic in (sent.topic, PATTERN, "#"):
            self.room -= 1
            return True
        return False


def _subscriptions(
    system: System, journals: Mapping[str, Sequence[Event]]
) -> Iterator[tuple[Client, list[Event]]]:
    events: dict[tuple[str, int], list[Event]] = defaultdict(list)
    clients = {}
    for client in (each for each in system.clients if each.subscribe is not None):
        name = client.group or client.name
        clients[name] = client
        for event in journals[client.name]:
            events[name, event.run if client.is_visitor else 0].append(event)
    return ((clients[name], each) for (name, _), each in events.items())
