"""Compare what the brokers did with the answers that a case states."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from pubsub_udp.cli.topology.case import Case, Party, Publication, Rows
from pubsub_udp.matching.filter_syntax import parse_filter


class Answers:
    def __init__(self, case: Case, is_routed_as_stated: bool) -> None:
        """With other routing than the case's, tables and paths differ, so only deliveries are checked."""
        self.checked = 0
        self.skipped = 0
        self.differences: list[str] = []
        self._case = case
        self._is_routed_as_stated = is_routed_as_stated

    def check_tables(self, statuses: dict[str, dict[str, Any]]) -> None:
        self._check_table("advertisements", self._case.advertisements, self._case.publishers, statuses)
        self._check_table("subscriptions", self._case.subscriptions, self._case.subscribers, statuses)

    def check_publication(
        self, number: int, publication: Publication, hops: list[str] | None, receivers: list[str]
    ) -> None:
        """`hops` is None if it was refused."""
        title = f"publication {number}"
        if publication.refused is not None:
            fates = ("accepted", "refused")
            self._compare(f"fate of {title}", [fates[publication.refused]], [fates[hops is None]])
        self._compare(f"receivers of {title}", publication.received_by, receivers)
        self._compare_routing(f"hops of {title}", publication.hops, hops or [])

    def check_bloom(self, links: list[str]) -> None:
        self._compare_routing("links in the last Bloom filter", self._case.bloom_links, links)

    def _check_table(
        self, table: str, rows: Rows | None, owners: dict[str, Party], statuses: dict[str, dict[str, Any]]
    ) -> None:
        for broker, stated in (rows or {}).items():
            expected = {_row(str(parse_filter(owners[who].filter)), via) for who, via in stated}
            found = (_row(row["filter"], row["via"]) for row in statuses[broker][table])
            self._compare_routing(f"{table} at {broker}", expected, found)

    def _compare_routing(self, what: str, expected: Iterable[str] | None, found: Iterable[str]) -> None:
        if self._is_routed_as_stated:
            self._compare(what, expected, found)
        else:
            self.skipped += expected is not None

    def _compare(self, what: str, expected: Iterable[str] | None, found: Iterable[str]) -> None:
        if expected is None:
            return
        self.checked += 1
        stated, real = Counter(expected), Counter(found)
        if stated != real:
            self.differences.append(f"{what}: expected {_listed(stated)}, but found {_listed(real)}")


def _row(where: str | None, via: str) -> str:
    return f"[{where or 'everything'}] via {via}"


def _listed(items: Counter[str]) -> str:
    return ", ".join(sorted(items.elements())) or "none"
