"""Turn the broker's counters into Prometheus metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from heapq import heappush, heappushpop
from typing import Any, Final

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.metrics_core import Metric

from pubsub_udp.broker.background import Work
from pubsub_udp.broker.status import status
from pubsub_udp.cluster.ring.cluster import RingCluster
from pubsub_udp.node.broker_node import BrokerNode

MAX_SERIES: Final = 1000  # of each metric that has one for every topic or client; the largest are kept
PREFIX: Final = "pubsub_udp_"

Scan = Iterator[Metric | None]  # None stands for a row that has been read
Series = dict[tuple[str], float]


def measure(node: BrokerNode, is_wanted: Callable[[str], bool], now: float) -> Work[list[Metric]]:
    """Read the counters, and go through those tables that a wanted metric needs, a slice at a time."""
    tables = status(node.core, now)
    metrics = list(_read_counters(node, tables))
    scans = {
        ("clients", "client_queued_bytes", "client_rtt_seconds"): _scan_clients(tables["clients"].items),
        ("topic_published",): _scan_topics(tables["topics"].items),
        ("subscriptions",): _count_subscriptions(node),
    }
    if "ring" in tables:
        scans["ring_backed_up_topics",] = _count_backed_up(tables["ring"]["backed_up"].items)
    if "network" in tables:
        scans["network_backlog_messages",] = _scan_backlogs(tables["network"]["backlogs"].items)
    if "durable" in tables:
        scans["durable_unread",] = _scan_durable(tables["durable"].items)
    for names, scan in scans.items():
        for metric in scan if any(is_wanted(PREFIX + name) for name in names) else ():
            if metric:
                metrics.append(metric)
            yield len(metric.samples) if metric else 1
    return metrics


class _Largest:
    """This keeps the MAX_SERIES largest values, with their labels."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, str]] = []

    def add(self, value: float, label: str) -> None:
        (heappush if len(self._heap) < MAX_SERIES else heappushpop)(self._heap, (value, label))

    @property
    def series(self) -> Series:
        return {(label,): value for value, label in sorted(self._heap, reverse=True)}


def _scan_clients(rows: Iterable[dict[str, Any] | None]) -> Scan:
    states = {("present",): 0, ("away",): 0}
    queued, round_trips = _Largest(), _Largest()
    for row in rows:
        if row:
            states["away" if row["away"] else "present",] += 1
            queued.add(row["queued_bytes"], row["name"])
            if row["rtt_ms"] is not None:
                round_trips.add(row["rtt_ms"] * 0.001, row["name"])
        yield None
    yield _family(Gauge, "clients", "Clients.", ["state"], states)
    yield _family(Gauge, "client_queued_bytes", "Queued for a client.", ["client"], queued.series)
    yield _family(
        Gauge, "client_rtt_seconds", "A client's smoothed round trip.", ["client"], round_trips.series
    )


def _scan_largest(
    rows: Iterable[dict[str, Any] | None], value_key: str, label_key: str, family: Callable[[Series], Metric]
) -> Scan:
    """Make a metric from the rows that have the largest values under `value_key`."""
    largest = _Largest()
    for row in rows:
        if row:
            largest.add(row[value_key], row[label_key])
        yield None
    yield family(largest.series)


def _scan_topics(rows: Iterable[dict[str, Any]]) -> Scan:
    family = partial(_family, Counter, "topic_published", "Messages published on a topic.", ["topic"])
    return _scan_largest(rows, "published", "name", family)


def _scan_durable(rows: Iterable[dict[str, Any] | None]) -> Scan:
    family = partial(_family, Gauge, "durable_unread", "Messages that it has not consumed.", ["name"])
    return _scan_largest(rows, "unread", "name", family)


def _scan_backlogs(rows: Iterable[dict[str, Any] | None]) -> Scan:
    text = "At most so many messages wait in the store for that peer."
    family = partial(_family, Gauge, "network_backlog_messages", text, ["peer"])
    return _scan_largest(rows, "messages", "peer", family)


def _count_subscriptions(node: BrokerNode) -> Scan:
    count = node.counters().patterns
    for row in () if isinstance(node.cluster, RingCluster) else node.cluster.router.model.subscriptions():
        count += row is not None
        yield None
    yield _family(Gauge, "subscriptions", "Subscribed patterns.", [], {(): count})


def _count_backed_up(names: Iterable[str | None]) -> Scan:
    count = 0
    for name in names:
        count += name is not None
        yield None
    yield _family(Gauge, "ring_backed_up_topics", "Topics of others that it has a copy of.", [], {(): count})


def _read_counters(node: BrokerNode, tables: dict[str, Any]) -> Iterator[Metric]:
    counts = node.counters()
    yield _family(
        Counter, "client_events", "Arrivals and departures.", ["event", "reason"], counts.client_events
    )
    dropped = {(reason,): count for reason, count in tables["dropped"].items()}
    yield _family(
        Counter, "dropped", "Datagrams, handshakes and classic messages dropped.", ["reason"], dropped
    )
    for kind, name, text, key in (
        (Gauge, "limit", "A limit's setting.", "limit"),
        (Counter, "limit_met", "How often a limit was met.", "met"),
    ):
        limits = {(setting,): row[key] for setting, row in tables["limits"].items()}
        yield _family(kind, name, text, ["setting"], limits)
    for kind, name, text, value in (
        (Gauge, "topics", "Topics.", counts.topics),
        (Gauge, "queued_bytes", "Queued for all subscribers.", counts.queued_bytes),
        (Gauge, "history_bytes", "Kept as history.", counts.history_bytes),
        (Counter, "messages_published", "Messages taken from publishers.", counts.published),
        (Counter, "messages_delivered", "Messages that subscribers acknowledged.", counts.delivered),
        (Counter, "messages_missed", "Messages that overflowed or expired in a queue.", counts.missed),
        (Counter, "requests", "Requests passed to a server.", counts.requests),
    ):
        yield _family(kind, name, text, [], {(): value})
    yield from _measure_peers(tables["peers"])
    if "network" in tables:
        yield from _measure_network(tables["network"], tables["peers"])
    if "ring" in tables:
        yield from _measure_ring(tables["ring"], counts.topics)
    if "store" in tables:
        yield from _measure_store(tables["store"], counts.durable)
    if "mqtt" in tables:
        yield from _measure_mqtt(tables["mqtt"])


def _measure_mqtt(mqtt: dict[str, Any]) -> Iterator[Metric]:
    for kind, name, text, key in (
        (Gauge, "mqtt_connections", "MQTT connections.", "connections"),
        (Gauge, "mqtt_offline_sessions", "MQTT sessions that wait for their client.", "offline_sessions"),
        (Counter, "mqtt_messages_received", "Messages from MQTT clients.", "received"),
        (Counter, "mqtt_messages_sent", "Messages sent to MQTT clients.", "sent"),
        (Counter, "mqtt_gaps", "Gaps in what MQTT clients were sent.", "gaps"),
        (Counter, "mqtt_refused", "Refusals of MQTT clients.", "refused"),
    ):
        yield _family(kind, name, text, [], {} if mqtt[key] is None else {(): mqtt[key]})
    closed = {(reason,): count for reason, count in mqtt["closed"].items()}
    yield _family(Counter, "mqtt_closed", "MQTT connections that were closed.", ["reason"], closed)


def _measure_ring(ring: dict[str, Any], owned: int) -> Iterator[Metric]:
    for name, text, value in (
        ("ring_members", "Members of the ring.", len(ring["members"])),
        ("ring_epoch", "Rises with each change of the ring.", ring["epoch"]),
        ("ring_copies", "Copies that the ring keeps of each topic.", ring["copies"] or 0),
        ("ring_restored", "Whether every topic has all its copies.", ring["restored"]),
        ("ring_serving", "Whether nothing keeps this member from serving.", ring["problem"] is None),
        ("ring_owned_topics", "Topics that this member owns.", owned),
    ):
        yield _family(Gauge, name, text, [], {(): value})


def _measure_store(store: dict[str, Any], durable: int) -> Iterator[Metric]:
    for name, text, value in (
        ("store_bytes", "Messages kept in topics' logs.", store["bytes"]),
        ("store_writable", "Whether the last write succeeded.", store["problem"] is None),
        ("durable_subscriptions", "Durable subscriptions.", durable),
    ):
        yield _family(Gauge, name, text, [], {(): value})
    yield _family(Counter, "store_damaged", "Batches and records found damaged.", [], {(): store["damaged"]})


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
    family = kind(PREFIX + name, text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family
