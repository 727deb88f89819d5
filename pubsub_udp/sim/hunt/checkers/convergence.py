"""When all clients have left, every table is empty."""

from typing import Final

from pubsub_udp.sim.hunt.context import Checker

PATIENCE: Final = 45.0  # A session that was not closed lasts for the grace period.


class Convergence(Checker):
    promise = "convergence"

    def after(self) -> None:
        _, overlay, workload, _ = self.context
        for tracked in workload.tracked_subscriptions:
            tracked.reader.appetite = 0
        for client in workload.clients:
            self.require(client.node.failure is None, f"a client has stopped: {client.node.failure}")
            client.node.close(overlay.now)
        end = overlay.now + PATIENCE
        overlay.run_for(0.2)
        while (left := self._leftovers()) and overlay.now < end:
            overlay.run_for(1)
        self.require(not left, f"this is left: {left}")

    def _leftovers(self) -> dict[str, object]:
        overlay, left = self.context.overlay, dict[str, object]()
        durable = any(tracked.is_durable for tracked in self.context.workload.tracked_subscriptions)
        for name, broker in overlay.brokers.items():
            status = overlay.status(name)
            tables = {table: status[table] for table in ("clients", "advertisements", "routes")}
            counts = broker.counters()
            tables["subscriptions"] = counts.patterns if durable else status["subscriptions"]
            tables["bytes"] = counts.queued_bytes + broker.listener.reassembly.total
            left |= {f"{name}'s {table}": rows for table, rows in tables.items() if rows}
        return left
