"""Runs the stages for just the groups whose input has changed."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from pubsub_udp.analysis import results
from pubsub_udp.analysis.collector import Collector, Written
from pubsub_udp.analysis.following.compaction import HISTORY_NS, compacted
from pubsub_udp.analysis.following.state import EXTRACTION, Cells, State, cells_of
from pubsub_udp.analysis.groups import Group, Key, rows_in
from pubsub_udp.analysis.pipeline import stages_for
from pubsub_udp.analysis.results import Figures, Section
from pubsub_udp.analysis.stages import client_tables, message_tables
from pubsub_udp.analysis.tables import Table
from pubsub_udp.analysis.timeline import Timeline

HOUR_NS: Final = 3600 * 10**9
# These sections grow with time, so their rows are kept by the hour of this column.
BY_THE_HOUR: Final = {results.EVENTS: "time_ns", results.INTERVALS: "start_ns"}

_STAGES: Final = stages_for(results.SECTIONS)
_KEPT_RESULTS: Final = (*results.SECTIONS, results.CLOCK_FAULTS)
_MOST_CELLS: Final = 12  # A table's cells under one key are merged when there are more.
# Every micro-batch moves the end of the capture, and refines a connection's clocks. That alone changes
# little in old groups, and there may be many, so only some of them are run each time.
_REFINEMENTS: Final = (
    *(message_tables.ROUTES, message_tables.CLOCK_OFFSETS, message_tables.UNSEEN_DELAYS),
    client_tables.IDENTITY,
)
_MOST_REFINED: Final = 50
_FORGOTTEN: Final = (
    *(client_tables.LINK_BINS, client_tables.PAUSES, client_tables.SPENDING),
    *(client_tables.MESSAGE_BINS, client_tables.BROKER_ACTIVITY),
)


class IncrementalPipeline:
    """Keeps the stages' results up to date as rows are added.

    Call its methods within a transaction of the state. Times are those of the capture's latest packet."""

    def __init__(self, state: State, timeline: Timeline) -> None:
        self._state = state
        self._timeline = timeline

    def add(self, extracted: Iterable[Written], time_ns: int) -> None:
        state = self._state
        for (table, key), data in cells_of(extracted).items():
            state.add(EXTRACTION, table, key, data, time_ns)
            state.mark_stale(table.grouping, key, has_news=True)
            if state.count(EXTRACTION, table, key) > _MOST_CELLS:
                merged = cells_of(
                    compacted(table, state.group(table.grouping, key, self._timeline, [table], EXTRACTION))
                )
                state.remove(EXTRACTION, table, key)
                state.add(EXTRACTION, table, key, merged[table, key], time_ns)

    def refresh(self, time_ns: int, is_complete: bool) -> set[tuple[Table, Key]]:
        """Run the stale groups, or with `is_complete` all of them. Return the results that have changed."""
        state, changed = self._state, set()
        for stage in _STAGES:
            for key in state.take_stale(stage.grouping, None if is_complete else _MOST_REFINED):
                group = state.group(stage.grouping, key, self._timeline)
                cells = _cells(stage.run([group]) if group else ())
                for table, its_key in state.replace(f"{stage.grouping.name} {key}", cells, time_ns):
                    if table.grouping == results.RESULTS:
                        changed.add((table, its_key))
                    else:
                        state.mark_stale(table.grouping, its_key, has_news=table not in _REFINEMENTS)
                    if table in _FORGOTTEN:
                        state.forget(table, its_key, time_ns - HISTORY_NS)
        return changed

    def results(self, tables: Sequence[Table], key: Key = ()) -> Group:
        return self._state.group(results.RESULTS, key, self._timeline, tables)

    def rows(self, section: Section, keys: Iterable[Key] | None = None) -> list[Figures]:
        """Return a section's rows in order: all of them, or those of some hours."""
        keys = self._state.keys(section) if keys is None else keys
        return sorted(
            (row for key in keys for row in self.results([section], key).rows(section)), key=section.order
        )


def _cells(written: Iterable[Written]) -> Cells:
    cells: Cells = {}
    kept = []
    for table, batch in written:
        if isinstance(table, Section) and table in BY_THE_HOUR:
            cells |= dict(_by_the_hour(table, rows_in(table, batch)))
        elif table.grouping != results.RESULTS or table in _KEPT_RESULTS:
            kept.append((table, batch))
    return cells | cells_of(kept)


def _by_the_hour(section: Section, rows: Sequence[Figures]) -> Iterator[tuple[tuple[Table, Key], bytes]]:
    outputs: dict[int, Collector] = {}
    for row in rows:
        outputs.setdefault(row[BY_THE_HOUR[section]] // HOUR_NS, Collector()).write(section, (), row)
    for hour, output in outputs.items():
        yield (section, (hour,)), cells_of(output.drain())[section, ()]
