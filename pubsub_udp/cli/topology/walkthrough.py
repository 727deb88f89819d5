"""Play a case a step at a time, and show what each broker decides and keeps."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import trio
from msgspec.structs import replace
from rich.console import Group
from rich.text import Text

from pubsub_udp.cli.decisions import Event, describe
from pubsub_udp.cli.status_tables import TITLES
from pubsub_udp.cli.stdio import STDIN, Output
from pubsub_udp.cli.tables import heading, open_console, table
from pubsub_udp.cli.topology.answers import Answers
from pubsub_udp.cli.topology.case import Case, Party, Publication, check_case
from pubsub_udp.cli.topology.demo_network import DemoNetwork, open_demo_network, take_all
from pubsub_udp.errors import NotAdvertised, PubSubError
from pubsub_udp.matching.filter_syntax import parse_filter
from pubsub_udp.runtime.trio.subscription import Subscription
from pubsub_udp.text import counted, printable


async def play_all(
    cases: Sequence[Case], routing: str | None, root: str | None, no_covering: bool, may_pause: bool
) -> None:
    """`routing`, `root` and `no_covering` overrule the cases."""
    screen = _Screen(may_pause)
    wrong = 0
    with suppress(BrokenPipeError):
        for position, stated in enumerate(cases):
            case = replace(stated, routing=routing or stated.routing, rendezvous=root or stated.rendezvous)
            check_case(case)
            covering = any(case.coverings) and not no_covering
            answers = Answers(case, case == stated and covering in case.coverings)
            if position:
                await screen.pause()
            async with open_demo_network(case, case.routing, covering) as network:
                await _Walkthrough(case, network, screen, answers).play(covering)
            await _judge(answers, screen)
            wrong += len(answers.differences)
    if wrong:
        raise PubSubError(f"{counted(wrong, 'prediction')} in the file turned out wrong")


async def _judge(answers: Answers, screen: "_Screen") -> None:
    if answers.checked:
        right = answers.checked - len(answers.differences)
        await screen.say(f"Predictions in the file: {right} of {answers.checked} came true.")
        await screen.say(*(f"  {each}" for each in answers.differences))
    if answers.skipped:
        await screen.say("Those about tables and paths are for other routing, so they were not checked.")


class _Screen:
    """This writes without blocking, since the brokers share the event loop and a pager may stop reading."""

    def __init__(self, may_pause: bool) -> None:
        self._output = Output()
        self._console = open_console(self._output.is_terminal)
        self._pauses = may_pause and self._output.is_terminal and os.isatty(STDIN)

    async def show(self, view: Group | Text) -> None:
        with self._console.capture() as captured:
            self._console.print(view)
        await self._output.write(captured.get().encode())

    async def say(self, *lines: str) -> None:
        await self._output.write("".join(f"{printable(line)}\n" for line in lines).encode())

    async def pause(self) -> None:
        if not self._pauses:
            await self.say("")
            return
        await self._output.write(b"(Enter goes on) ")
        self._pauses = bool(await trio.to_thread.run_sync(os.read, STDIN, 1024, abandon_on_cancel=True))
        await self._output.write(b"\x1b[A\x1b[K\n" if self._pauses else b"\r\x1b[K\n")  # Wipe the prompt.


class _Walkthrough:
    def __init__(self, case: Case, network: DemoNetwork, screen: _Screen, answers: Answers) -> None:
        self._case = case
        self._network = network
        self._screen = screen
        self._answers = answers
        self._crossings = Counter[str]()  # of a link, by what crossed it
        self._subscriptions: dict[str, Subscription] = {}
        self._steps = 0

    async def play(self, covering: bool) -> None:
        case, network = self._case, self._network
        await self._introduce(covering)
        for name, party in case.publishers.items():
            await self._advertise(name, party)
        await self._show_table("advertisements")
        for name, party in case.subscribers.items():
            await self._step(f"{name} at {party.at} subscribes to {_describe_filter(party)}")
            self._subscriptions[name] = await network.clients[name].subscribe(case.topic, where=party.filter)
            await self._show_decisions(party.at)
        await self._show_table("subscriptions")
        self._answers.check_tables(network.statuses())
        for number, publication in enumerate(case.publications, 1):
            await self._publish(number, publication)
        blooms = (status["network"].get("bloom", {}) for status in network.statuses().values())
        self._answers.check_bloom([link for bloom in blooms for link in bloom.get("last_links", ())])
        await self._show_costs()

    async def _show_costs(self) -> None:
        """Sum up what the routing model has cost, so that a class can compare models on one network."""
        statuses = self._network.statuses()
        rows = [
            sum(row["via"] in statuses for name in TITLES for row in status[name])
            for status in statuses.values()
        ]
        crossed = (
            f"{what}s {self._crossings[what]}" for what in ("advertisement", "subscription", "publication")
        )
        await self._screen.say(
            "",
            f"Links crossed: {', '.join(crossed)}.",
            f"Rows that lead to another broker: {sum(rows)}, and at most {max(rows)} at one broker.",
        )

    async def _introduce(self, covering: bool) -> None:
        case, network = self._case, self._network.brokers[self._case.brokers[0]].status()["network"]
        setting = f"covering {'on' if covering else 'off'}"
        if "rendezvous" in network:
            setting = f"the rendezvous broker is {network['rendezvous']}"
        await self._screen.show(
            heading(f"{case.name or 'A network'}: {self._case.routing} routing, {setting}")
        )
        spare = [set(link["between"]) for link in network["links"] if not link["on_tree"]]
        rows = (
            (
                name,
                broker.address,
                ", ".join(each + " (spare)" * ({name, each} in spare) for each in case.neighbours(name)),
                ", ".join(client for client, party in case.clients.items() if party.at == name),
            )
            for name, broker in sorted(self._network.brokers.items())
        )
        await self._screen.show(Group(*table(("broker", "address", "linked to", "clients"), rows)))

    async def _advertise(self, name: str, party: Party) -> None:
        """Advertise. It is a step only under advertisement routing; elsewhere it just binds the publisher."""
        if self._case.routing == "advertise":
            await self._step(f"{name} at {party.at} advertises {_describe_filter(party)}")
        await self._network.clients[name].advertise(self._case.topic, party.filter)
        await self._show_decisions(party.at)

    async def _publish(self, number: int, publication: Publication) -> None:
        publisher, at = self._network.clients[publication.by], self._case.publishers[publication.by].at
        attributes = json.dumps(publication.attributes, ensure_ascii=False)
        await self._step(f"{publication.by} at {at} publishes {attributes}")
        try:
            await publisher.publish(self._case.topic, b"", attributes=publication.attributes)
        except NotAdvertised as error:
            await self._screen.say(f"  refused: {error}")
            self._answers.check_publication(number, publication, None, [])
            return
        await publisher.flush()
        events = await self._show_decisions(at)
        hops = [(each["broker"], each["to"]) for each in events if each["action"] == "forwarded"]
        receivers = [name for name, each in self._subscriptions.items() for _ in take_all(each)]
        wasted = false_positives(hops, events)
        needed = [f"{source}>{target}" for source, target in hops if (source, target) not in wasted]
        await self._screen.say(f"  path: {' '.join(needed) or 'no link is crossed'}")
        if wasted:
            await self._screen.say(f"  wasted by a false positive: {' '.join(map('>'.join, wasted))}")
        await self._screen.say(f"  received by: {', '.join(receivers) or 'nobody'}")
        self._answers.check_publication(number, publication, needed, receivers)

    async def _step(self, title: str) -> None:
        self._steps += 1
        await self._screen.pause()
        await self._screen.show(heading(f"Step {self._steps}: {title}"))

    async def _show_decisions(self, start: str) -> list[Event]:
        events = await self._network.decisions(self._case.topic, start)
        self._crossings.update(each["what"] for each in events if each["action"] == "forwarded")
        width = max(map(len, self._case.brokers))
        await self._screen.say(*(f"  {each['broker']:<{width}}  {describe(each)}" for each in events))
        return events

    async def _show_table(self, name: str) -> None:
        statuses = self._network.statuses()
        rows = [
            (None if position else broker, row["filter"] or "everything", row["via"])
            for broker, status in statuses.items()
            for position, row in enumerate(status[name] or [{"filter": "-", "via": None}])
        ]
        if any(status[name] for status in statuses.values()):
            await self._screen.show(Group(*table(("broker", "filter", "next hop"), rows, TITLES[name])))


def _describe_filter(party: Party) -> str:
    return str(parse_filter(party.filter)) or "everything"


def false_positives(hops: list[tuple[str, str]], events: list[Event]) -> list[tuple[str, str]]:
    """Return the hops on the way down from the rendezvous broker that it did not put in the filter."""
    for position, event in enumerate(events):
        if "links" in event:
            upward = sum(each["action"] == "forwarded" for each in events[:position])
            return [hop for hop in hops[upward:] if ">".join(hop) not in event["links"]]
    return []
