from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pubsub_udp.analysis.collector import Collector
from pubsub_udp.analysis.groups import Group, groups_in, slices_of
from pubsub_udp.analysis.rows import Rows
from pubsub_udp.analysis.stages.link_tables import Event
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, RowTable, Runs
from pubsub_udp.analysis.timeline import Timeline
from tests.analysis.incidents import run_incident
from tests.analysis.simulated import run
from tests.analysis.without_spark import report_of
from tests.capture.building import write_pcap

GROUPING = Grouping("test", ("key",))


def shuffled(table, collector):
    """Return the groups as Spark gives them: sorted by key, and in batches that cut through groups."""
    rows = pa.Table.from_batches([batch for _, batch in collector.drain()]).sort_by("key")
    slices = (each for part in rows.to_batches(2) for each in slices_of(part, ("key",), {table.name: table}))
    return list(groups_in(slices, Timeline()))


@pytest.mark.parametrize("kind", [ArrayTable, PackedTable])
@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(-2, 0), st.booleans()), min_size=1), min_size=1
    )
)
def test_every_row_of_an_array_table_reaches_its_group(kind, chunks):
    table, collector = kind(GROUPING, "t", plain="i2", runs=Runs("i8"), flag=Runs("?")), Collector()
    for key, value, flag in (np.array(chunk).T for chunk in chunks):
        collector.scatter(table, {"plain": value, "runs": value << 60, "flag": flag}, key)
    read = Group.array if kind is ArrayTable else Group.columns
    found = [
        (*group.key, *row)
        for group in shuffled(table, collector)
        for row in zip(*(read(group, table)[name].tolist() for name in table.columns), strict=True)
    ]
    assert sorted(found) == sorted((key, n, n << 60, flag) for chunk in chunks for key, n, flag in chunk)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-129, 129), min_size=1), min_size=1))
def test_packed_values_come_back_whatever_their_differences(cells):
    table, collector = PackedTable(GROUPING, "t", n="i8"), Collector()
    for key, values in enumerate(cells):
        collector.write_array(table, (key,), {"n": np.array(values, np.int64)})
    assert [group.columns(table)["n"].tolist() for group in shuffled(table, collector)] == cells


def test_rows_that_were_taken_do_not_see_a_column_that_is_replaced_later():
    rows = Rows(4, {"a": np.array([3, 1, 2, 1]), "b": np.arange(4)})
    ordered = rows.sorted_by("a")
    chosen = ordered[ordered["a"] > 1]
    rows["b"], ordered["a"] = 7, 0
    both = Rows.joined([chosen, rows.take(np.array([0]))])
    assert (both["a"].tolist(), both["b"].tolist()) == ([2, 3, 3], [2, 0, 7])


def test_many_rows_of_one_key_take_several_small_cells():
    table, collector = ArrayTable(GROUPING, "t", n="i8"), Collector()
    collector.write_array(table, (7,), {"n": np.arange(10_000)})
    ((_, batch),) = collector.drain()
    cells = [cell["n"] for cell in batch["t"].to_pylist()]
    assert [len(cell) for cell in cells] == [4096, 4096, 1808] and set(batch["key"].to_pylist()) == {7}
    assert np.concatenate(cells).tolist() == list(range(10_000))


class Inner(NamedTuple):
    event: Event
    name: str | None


class Outer(NamedTuple):
    inner: Inner | None
    many: tuple[Inner, ...]
    text: bytes


def test_nested_rows_come_back_as_they_were_written():
    table, collector, inner = RowTable(GROUPING, "t", Outer), Collector(), Inner(Event.OUTAGE, None)
    rows = [
        Outer(None, (), b""),
        Outer(inner, (Inner(Event.REORDERED, "é"), inner), b"\xff"),
        Outer(None, (inner,), b"x"),
    ]
    for key, row in enumerate(rows):
        collector.write(table, (key,), row)
    assert [group.rows(table) for group in shuffled(table, collector)] == [[row] for row in rows]


@pytest.mark.parametrize("is_stamped", [True, False])
def test_no_figure_depends_on_the_order_in_which_a_shuffle_gives_the_rows(tmp_path, monkeypatch, is_stamped):
    paths = run_incident(2, "loss", is_stamped=is_stamped).files(tmp_path, ["broker", "sub"])
    captures = [paths, paths[:1], [write_pcap(tmp_path / "flood", run(0.2)[1]["broker"])]]
    expected = [report_of(*capture, interval=1) for capture in captures]
    rows, random = Group.rows, np.random.default_rng(0)
    for read in (Group.array, Group.columns):
        monkeypatch.setattr(
            Group, read.__name__, lambda *given, read=read: (a := read(*given))[random.permutation(len(a))]
        )
    monkeypatch.setattr(Group, "rows", lambda *arguments: rows(*arguments)[::-1])
    assert [report_of(*capture, interval=1) for capture in captures] == expected
