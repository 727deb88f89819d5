"""Read every row of a stopped store and report what is damaged. It changes nothing."""

import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pubsub_udp.errors import StoreError
from pubsub_udp.store import facts
from pubsub_udp.store.commits import Commits, describe_lost_commits, read_commits
from pubsub_udp.store.errors import Damaged, reason_of
from pubsub_udp.store.rebuild import describe_losses
from pubsub_udp.store.rows import BATCH_TRAILER, Row, subscription_of
from pubsub_udp.store.salvage import Salvage, check_index
from pubsub_udp.store.schema import DATABASE, LOCK, SMALL_TABLES, check_identity, connect_read_only
from pubsub_udp.store.table_list import find_restoration
from pubsub_udp.wire.control import GapReason


@dataclass
class Report:
    version: int
    topics: int = 0
    durable: int = 0
    batches: int = 0
    messages: int = 0
    bytes: int = 0
    lost: dict[str, int] = field(default_factory=dict)  # by topic: messages that its log should have
    problems: list[str] = field(default_factory=list)


def check_store(folder: Path) -> Report:
    expected = read_commits(folder)
    if not expected.latest and not (folder / DATABASE).is_file():
        raise StoreError(f"there is no store in {folder}; name the folder that the broker's --store names")
    try:
        with ExitStack() as stack:
            if (folder / LOCK).exists():
                _keep_brokers_out(stack.enter_context(closing(_open_lock(folder))), folder)
            report = Report(check_identity(folder))
            if report.version and find_restoration(folder, report.version):
                raise Damaged("its list of tables is damaged; a broker restores that at its start")
            if report.version:
                _check_database(stack.enter_context(closing(connect_read_only(folder))), report, expected)
            elif text := describe_lost_commits(Commits(), expected):
                report.problems.append(text)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot read the store {folder}: {reason_of(error)}") from None
    return report


def _open_lock(folder: Path) -> sqlite3.Connection:
    return sqlite3.connect(
        f"{(folder / LOCK).resolve().as_uri()}?mode=ro", uri=True, timeout=0, isolation_level=None
    )


def _keep_brokers_out(lock: sqlite3.Connection, folder: Path) -> None:
    try:
        lock.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StoreError(f"a broker is using the store {folder}; stop it first") from None
        raise


def _check_database(database: sqlite3.Connection, report: Report, expected: Commits) -> None:
    salvage = Salvage(database)
    tables = {table: list(salvage.rows(table)) for table in SMALL_TABLES}
    subscriptions = [subscription_of(row)[0] for row in tables["subscriptions"]]
    report.durable = sum(
        bool(each.durable) and each.gap != GapReason.SUBSCRIPTION_EXPIRED for each in subscriptions
    )
    report.topics = sum(bool(row[2]) for row in tables["logs"])
    _count_messages({row[0]: range(row[4], row[7]) for row in tables["logs"]}, salvage.entries(), report)
    report.problems += [f"damaged: {each}" for each in describe_losses(salvage)]
    with suppress(sqlite3.Error):  # If this fails, the facts have been reported as damaged.
        state = facts.read_state(database)
        if state and (text := describe_lost_commits(state.commits, expected)):
            report.problems.append(text)
    try:
        check_index(database)
        (verdict,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.Error as error:
        verdict = str(error)
    if verdict != "ok":
        report.problems.append(f"the database's pages are damaged ({verdict.splitlines()[-1]})")


def _count_messages(offsets: dict[str, range], batches: Iterable[Row], report: Report) -> None:
    """Compare the sound batches with the offsets that each log should hold."""
    found: Counter[str] = Counter()
    for topic, start, end, *_, blob in batches:
        held = offsets.get(topic, range(0))
        if (messages := min(end, held.stop) - max(start, held.start)) > 0:
            found[topic] += messages
            report.batches += 1
            report.bytes += len(blob) - BATCH_TRAILER
    report.messages = found.total()
    report.lost = {topic: lost for topic, held in offsets.items() if (lost := len(held) - found[topic]) > 0}
