"""`--metrics`: the broker's figures for Prometheus."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import trio
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from pubsub_udp.broker.core import BrokerCore
from pubsub_udp.clock import monotonic
from pubsub_udp.runtime.udp import unusable
from pubsub_udp.transport.node import Address, format_address

MAX_SERIES = 1000  # of each metric that has one for every topic or client; the largest are kept


class _BrokerCollector(Collector):
    def __init__(self, core: BrokerCore) -> None:
        self._core = core
        self._token = trio.lowlevel.current_trio_token()

    def collect(self) -> Iterable[Metric]:
        # This is the HTTP server's thread, and the tables belong to trio's.
        return trio.from_thread.run_sync(list, _measure(self._core), trio_token=self._token)


def _measure(core: BrokerCore) -> Iterator[Metric]:
    status, exchange = core.status(monotonic()), core.exchange
    clients, topics, backlog = status["clients"], status["topics"], exchange.backlog
    away = sum(client["away"] for client in clients)
    yield _family(
        Gauge, "clients", "Clients.", ["state"], {("present",): len(clients) - away, ("away",): away}
    )
    yield _family(
        Counter,
        "client_events",
        "Arrivals and departures.",
        ["event", "reason"],
        core.sessions.presence.counts,
    )
    yield _family(
        Counter,
        "dropped",
        "Datagrams, handshakes and classic messages dropped.",
        ["reason"],
        {(reason,): count for reason, count in status["dropped"].items()},
    )
    for kind, name, text, key in (
        (Gauge, "limit", "A limit's setting.", "limit"),
        (Counter, "limit_met", "How often a limit was met.", "met"),
    ):
        limits = {(setting,): row[key] for setting, row in status["limits"].items()}
        yield _family(kind, name, text, ["setting"], limits)
    for kind, name, text, value in (
        (Gauge, "topics", "Topics.", len(topics)),
        (Gauge, "subscriptions", "Subscribed patterns.", len(status["subscriptions"])),
        (Gauge, "queued_bytes", "Queued for all subscribers.", backlog.total),
        (Gauge, "history_bytes", "Kept as history.", exchange.history.bytes),
        (Counter, "messages_published", "Messages taken from publishers.", exchange.published),
        (Counter, "messages_delivered", "Messages that subscribers acknowledged.", backlog.delivered),
        (Counter, "messages_missed", "Messages that overflowed or expired in a queue.", backlog.missed),
        (Counter, "requests", "Requests passed to a server.", core.commands.calls_made),
    ):
        yield _family(kind, name, text, [], {(): value})
    for kind, name, text, label, rows, key, scale in (
        (Counter, "topic_published", "Messages published on a topic.", "topic", topics, "published", 1),
        (Gauge, "client_queued_bytes", "Queued for a client.", "client", clients, "queued_bytes", 1),
        (Gauge, "client_rtt_seconds", "A client's smoothed round trip.", "client", clients, "rtt_ms", 0.001),
    ):
        known = sorted(
            ((row[key] * scale, row["name"]) for row in rows if row[key] is not None), reverse=True
        )
        yield _family(kind, name, text, [label], {(subject,): value for value, subject in known[:MAX_SERIES]})
    yield from _measure_peers(status["peers"])
    if "network" in status:
        yield from _measure_network(status["network"], status["peers"])
    if "ring" in status:
        yield from _measure_ring(status["ring"])
    if "store" in status:
        yield from _measure_store(status["store"], status["durable"])


def _measure_ring(ring: dict[str, Any]) -> Iterator[Metric]:
    for name, text, value in (
        ("ring_members", "Members of the ring.", len(ring["members"])),
        ("ring_epoch", "Rises with each change of the ring.", ring["epoch"]),
        ("ring_copies", "Copies that the ring keeps of each topic.", ring["copies"] or 0),
        ("ring_restored", "Whether every topic has all its copies.", ring["restored"]),
        ("ring_serving", "Whether nothing keeps this member from serving.", ring["problem"] is None),
        ("ring_owned_topics", "Topics that this member owns.", len(ring["owned"])),
        ("ring_backed_up_topics", "Topics of others that it has a copy of.", len(ring["backed_up"])),
    ):
        yield _family(Gauge, name, text, [], {(): value})


def _measure_store(store: dict[str, Any], durable: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, text, value in (
        ("store_bytes", "Messages kept in topics' logs.", store["bytes"]),
        ("store_writable", "Whether the last write succeeded.", store["problem"] is None),
        ("durable_subscriptions", "Durable subscriptions.", len(durable)),
    ):
        yield _family(Gauge, name, text, [], {(): value})
    largest = sorted(((row["unread"], row["name"]) for row in durable), reverse=True)[:MAX_SERIES]
    unread = {(name,): count for count, name in largest}
    yield _family(Gauge, "durable_unread", "Messages that it has not consumed.", ["name"], unread)


def _measure_network(network: dict[str, Any], peers: list[dict[str, Any]]) -> Iterator[Metric]:
    for kind, name, text, value in (
        (Gauge, "network_brokers", "Brokers in reach, with this one.", len(network["brokers"])),
        (Gauge, "network_awaited_brokers", "Brokers that are cut off.", len(network["awaited"])),
        (Gauge, "network_kept_bytes", "Kept for brokers that are cut off.", network["kept_bytes"]),
        (Counter, "network_wasted", "Messages that came from a peer for nobody.", network["wasted"]),
    ):
        yield _family(kind, name, text, [], {(): value})
    if (rate := network.get("bloom", {}).get("false_positive_rate")) is not None:
        yield _family(Gauge, "bloom_false_positive_ratio", "The mean of the filters sent.", [], {(): rate})
    control = {
        (peer["name"], type_): count for peer in peers for type_, count in peer["control_sent"].items()
    }
    yield _family(Counter, "peer_control_sent", "Control records sent to a peer.", ["peer", "type"], control)


def _measure_peers(peers: list[dict[str, Any]]) -> Iterator[Metric]:
    for kind, name, text, key, scale in (
        (Gauge, "peer_up", "Whether the link to a peer stands.", "up", 1),
        (Gauge, "peer_on_tree", "Whether messages are routed over it.", "on_tree", 1),
        (Gauge, "peer_rtt_seconds", "A peer's smoothed round trip.", "rtt_ms", 0.001),
        (Counter, "peer_publications_sent", "Messages sent to a peer.", "publications_sent", 1),
    ):
        known = {(peer["name"],): peer[key] * scale for peer in peers if peer.get(key) is not None}
        yield _family(kind, name, text, ["peer"], known)


def _family(
    kind: type[Counter] | type[Gauge], name: str, text: str, labels: list[str], values: Mapping[Any, float]
) -> Metric:
    family = kind(f"pubsub_udp_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


@asynccontextmanager
async def serve_metrics(core: BrokerCore, address: Address) -> AsyncIterator[str]:
    """Yields the address that it listens on."""
    registry = CollectorRegistry()
    registry.register(_BrokerCollector(core))
    ProcessCollector(registry=registry)
    try:
        server, _ = start_http_server(address[1], address[0], registry)
    except OSError as error:
        raise unusable(address, error) from None
    try:
        yield format_address(server.server_address)
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(server.shutdown)
        server.server_close()
