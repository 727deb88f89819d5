"""Carries requests to servers at other brokers. Each broker on the way notes where the reply has to go."""

from functools import partial

from pubsub_udp.broker.commands import TOO_LATE, OpenCalls
from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.broker.open_requests import OpenRequest, OpenRequests, Reply
from pubsub_udp.broker.receipt import Then
from pubsub_udp.cluster.tree.group_homes import GroupHomes
from pubsub_udp.cluster.tree.hop import Hop
from pubsub_udp.cluster.tree.neighbour import Neighbour, Neighbours, record_of
from pubsub_udp.cluster.tree.router import Router
from pubsub_udp.transport.records import Record
from pubsub_udp.wire.control import CANCEL, EVICT, OUTCOME, Code, Command, Outcome
from pubsub_udp.wire.deadlines import deadline_of
from pubsub_udp.wire.group_calls import GROUP_COMMAND_PREFIX
from pubsub_udp.wire.header import Kind
from pubsub_udp.wire.peering import Call, Route


class RemoteCalls:
    def __init__(self, router: Router, core: BrokerCore, neighbours: Neighbours, homes: GroupHomes) -> None:
        self._homes = homes
        self._router = router
        self._trace = core.context.trace
        self._core = core
        self._neighbours = neighbours
        self._open: dict[Hop, OpenCalls] = {}
        self._received: dict[Hop, OpenRequests] = {}
        self._busy: dict[str, int] = {}  # This counts our own clients' open requests, by server.
        self._turn = 0

    def ask(self, caller: str, command: Command, request: OpenRequest, now: float) -> None:
        if not self._router.is_ready:
            self._router.when_settled(partial(self.ask, caller, command, request))
            return
        if command.name == EVICT:
            client = command.argument.decode(errors="replace")
        elif server := self._choose(self._router.directory.servers_of(command.name)):
            client, request.reply = server, partial(self._count_reply, server, request.reply)
            self._busy[server] = self._busy.get(server, 0) + 1
        else:
            self._trace.note("dropped", "request", command.name, client=caller, why="nobody serves it")
            request.reply(Outcome(0, Code.NO_SERVER), now)
            return
        self.ask_server(client, caller, command.name, command.argument, request, now)

    def ask_server(
        self, server: str, caller: str, name: str, argument: bytes, request: OpenRequest, now: float
    ) -> None:
        hops_left = min(2 * len(self._router.tree.brokers), 0xFFFF)
        self._pass_on(Call(0, server, caller, hops_left, name, argument), request, now)

    def on_call(self, call: Call, neighbour: Neighbour, born: float, now: float) -> None:
        received = self._received.setdefault(neighbour.hop, OpenRequests())
        if call.name == CANCEL:
            received.cancel(call.request, now)
            return
        reply = partial(self._send_back, neighbour, call._replace(argument=b""))
        self._pass_on(call, received.add(call.request, reply, deadline_of(call.ttl_us, born)), now)

    def on_reply(self, outcome: Outcome, hop: Hop, now: float) -> None:
        if hop in self._open:
            self._open[hop].reply(outcome, now)

    def on_link_down(self, hop: Hop, now: float) -> None:
        self._received.pop(hop, OpenRequests()).cancel_all(now)
        if calls := self._open.pop(hop, None):
            calls.fail(
                f"the link to the broker {hop.name!r} was lost before the reply, and it may have run", now
            )

    def _choose(self, servers: list[Route]) -> str | None:
        """Return the least busy server. Equally busy ones take turns."""
        fewest = min((self._busy.get(each.client, 0) for each in servers), default=0)
        idle = sorted(each.client for each in servers if self._busy.get(each.client, 0) == fewest)
        self._turn += 1
        return idle[self._turn % len(idle)] if idle else None

    def _count_reply(self, server: str, reply: Reply, outcome: Outcome, now: float) -> None:
        self._busy[server] -= 1
        if not self._busy[server]:
            del self._busy[server]
        reply(outcome, now)

    def _pass_on(self, call: Call, request: OpenRequest, now: float) -> None:
        router = self._router
        if not router.is_ready:
            router.when_settled(partial(self._pass_on, call, request))
            return
        route = router.directory.route_to(call.client)
        hop = router.hop_towards(route.broker) if route else None
        if hop is None or not call.hops_left:
            self._run_here(call, request, now)
            return
        neighbour = self._neighbours.at(hop)

        def send(number: int, ttl_us: int) -> Then:
            def cancel(now: float) -> None:
                record.expire(ttl_us)
                # It names no client and has no hop left, so a first-release broker does not pass it on.
                neighbour.calls.put(record_of(Call(number, "", "", 0, CANCEL, b""), now))

            record = record_of(
                call._replace(request=number, hops_left=call.hops_left - 1, ttl_us=ttl_us), now
            )
            neighbour.calls.put(record)
            return cancel

        calls = self._open.setdefault(hop, OpenCalls())
        if calls.pass_on(request, len(call.argument), send, now):
            self._trace.note("forwarded", "request", call.name, client=call.caller, to=hop.name)

    def _run_here(self, call: Call, request: OpenRequest, now: float) -> None:
        if not request.is_wanted(now):
            request.reply(TOO_LATE, now)
        elif call.name.startswith(GROUP_COMMAND_PREFIX):
            self._homes.on_call(call, request, now)
        elif call.name == EVICT:
            request.reply(
                Outcome(0, Code.OK if self._core.sessions.evict(call.client, now) else Code.NO_SUCH_CLIENT),
                now,
            )
        elif not self._core.commands.call(call.caller, Command(0, call.name, call.argument), request, now):
            request.reply(Outcome(0, Code.NO_SERVER), now)

    def _send_back(self, neighbour: Neighbour, call: Call, outcome: Outcome, now: float) -> None:
        neighbour.calls.put(Record(Kind.MESSAGE, OUTCOME.encode(outcome._replace(request=call.request)), now))
        self._trace.note("forwarded", "reply", call.name, client=call.caller, to=neighbour.hop.name)
