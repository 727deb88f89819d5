"""This module serves the broker's figures to Prometheus, for `--metrics`."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.metrics_core import Metric

from pubsub_udp.clock import monotonic
from pubsub_udp.node.broker_node import BrokerNode
from pubsub_udp.runtime.event_loop import EventLoop
from pubsub_udp.runtime.metric_families import measure
from pubsub_udp.runtime.udp import unusable
from pubsub_udp.transport.node import Address, format_address


class _Registry(CollectorRegistry):
    """The HTTP server's threads call this. The broker measures itself in its own, between its other work."""

    def __init__(self, loop: EventLoop, node: BrokerNode, wake: Callable[[], None]) -> None:
        super().__init__()
        self._node = node
        self._wake = wake
        self._loop = loop
        self._process = ProcessCollector(registry=None)
        self._scrapes: set[Future[list[Metric]]] = set()
        self._is_closed = False

    def collect(self, names: Collection[str] | None = None) -> Iterable[Metric]:
        """Return the metrics with these names, or all. A counter may be named with or without `_total`."""

        def is_wanted(family: str) -> bool:
            return names is None or family in names or f"{family}_total" in names

        scrape: Future[list[Metric]] = Future()
        if not self._loop.call_soon_threadsafe(partial(self._start_scrape, scrape, is_wanted)):
            return []
        return [each for each in (*scrape.result(), *self._process.collect()) if is_wanted(each.name)]

    def restricted_registry(self, names: Iterable[str]) -> Any:
        """Serve `name[]`. The library's own way needs every name at the start, but some appear later."""
        return _Selection(self, set(names))

    def close(self) -> None:
        """End the scrapes that the broker will not finish, so that their threads do not wait for ever."""
        self._is_closed = True
        for scrape in self._scrapes:
            scrape.set_result([])

    def _start_scrape(self, scrape: Future[list[Metric]], is_wanted: Callable[[str], bool]) -> None:
        def finish(metrics: list[Metric], now: float) -> None:
            self._scrapes.remove(scrape)
            scrape.set_result(metrics)

        if self._is_closed:
            scrape.set_result([])
        else:
            self._scrapes.add(scrape)
            self._node.core.context.jobs.run(scrape, measure(self._node, is_wanted, monotonic()), finish)
            self._wake()


class _Selection(NamedTuple):
    registry: _Registry
    names: Collection[str]

    def collect(self) -> Iterable[Metric]:
        return self.registry.collect(self.names)


@asynccontextmanager
async def serve_metrics(
    loop: EventLoop, node: BrokerNode, address: Address, wake: Callable[[], None]
) -> AsyncIterator[str]:
    """Yield the address that it listens on. `wake` tells the broker's driver that there is work."""
    registry = _Registry(loop, node, wake)
    try:
        server, _ = start_http_server(address[1], address[0], registry)
    except OSError as error:
        raise unusable(address, error) from None
    try:
        yield format_address(server.server_address)
    finally:
        registry.close()
        with server:
            await loop.run_shielded(partial(loop.run_in_thread, server.shutdown))
