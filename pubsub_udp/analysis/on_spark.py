"""Runs the stages on Spark. Each is one shuffle by its key and one `mapInArrow`, and is a cached DataFrame.

A stage's DataFrame has a struct column for each grouping that it writes to. The struct holds the key and a
field for each table, and is null in the rows that are for another grouping.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from operator import and_
from typing import Any, Final

import pyarrow as pa
from pyspark import StorageLevel, inheritable_thread_target
from pyspark.sql import DataFrame, functions

from pubsub_udp.analysis.collector import Written
from pubsub_udp.analysis.deployment import runs_locally
from pubsub_udp.analysis.groups import Group, groups_in, slices_of
from pubsub_udp.analysis.pipeline import BLOCKS, EXTRACTED, OPTIONAL_INPUTS, STAGES, Stage, stages_for
from pubsub_udp.analysis.results import DATAGRAMS, DELIVERIES, RESULTS
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, Table
from pubsub_udp.analysis.timeline import Timeline

_LISTS: Final = frozenset({DATAGRAMS, DELIVERIES})  # These results are large.


class SparkPipeline:
    """Runs a stage when a table first needs it, and keeps the stage's output for all later readers."""

    def __init__(
        self,
        extracted: DataFrame,
        timeline: Timeline,
        watch: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Start from `extracted`, which holds the EXTRACTED tables.

        `watch` is entered with each stage's name."""
        self.timeline = timeline
        self._watch = watch
        self.spark = extracted.sparkSession
        self._cached: list[DataFrame] = []
        self._done: set[Stage] = set()
        self._written: dict[Grouping, list[DataFrame]] = defaultdict(list)
        with watch("decoding"):
            summaries = self._keep(extracted, EXTRACTED)
            counts = (functions.count(summaries[each.grouping.name][each.name]) for each in OPTIONAL_INPUTS)
            (found,) = summaries.agg(*counts).collect()
        self._absent = {table for table, count in zip(OPTIONAL_INPUTS, found, strict=True) if not count}

    def table(self, table: Table) -> DataFrame:
        """Return a table of results, with a Spark row for each of its rows."""
        cells = self._results([table]).where(functions.col(table.name).isNotNull())
        if isinstance(table, ArrayTable):
            arrays = cells.select(f"{table.name}.*")
            return arrays.select(functions.inline(functions.arrays_zip(*table.columns)))
        return cells.select(functions.inline(table.name))

    def collect(self, tables: Sequence[Table]) -> Group:
        rows = self._results(tables)
        with self._watch("summaries"):
            batches = rows.toArrow().to_batches()
        by_name = {table.name: table for table in tables}
        return Group((), (each for batch in batches for each in slices_of(batch, (), by_name)), self.timeline)

    def release(self) -> None:
        for output in reversed(self._cached):
            output.unpersist()

    def _results(self, tables: Sequence[Table]) -> DataFrame:
        """Return these tables, after planning the stages that they still need.

        A thread runs the large stages in order meanwhile."""
        runner, jobs = ThreadPoolExecutor(1), list[Future[None]]()
        try:
            for stage in stages_for(tables):
                if stage not in self._done and stage.has_work(self._absent, self.timeline):
                    summaries = self._keep(self._run(stage, self._written[stage.grouping]), stage.writes)
                    if stage.grouping in BLOCKS:
                        compute = inheritable_thread_target(self.spark)(self._compute)
                        jobs.append(runner.submit(compute, stage.grouping.name, summaries))
                self._done.add(stage)
            for job in jobs:
                job.result()
        finally:
            runner.shutdown(wait=False, cancel_futures=True)
        names = [table.name for table in tables]
        schema = from_arrow_schema(pa.schema([(table.name, table.arrow_type) for table in tables]))
        nothing = self.spark.range(0).select(
            [functions.lit(None).cast(each.dataType).alias(each.name) for each in schema.fields]
        )
        found = [each for each in self._written[RESULTS] if set(each.columns) & set(names)]
        return _union([nothing, *found]).select(names)

    def _compute(self, name: str, output: DataFrame) -> None:
        with self._watch(name):
            output.write.format("noop").mode("overwrite").save()

    def _run(self, stage: Stage, inputs: Sequence[DataFrame]) -> DataFrame:
        """Plan one stage.

        Unlike `applyInArrow`, this lets one task add up and batch the output of many groups."""
        key = stage.grouping.key
        grouped = _union(inputs).repartition(*key).sortWithinPartitions(*key)
        task = partial(_run_stage, STAGES.index(stage), self.timeline)
        return grouped.mapInArrow(task, from_arrow_schema(schema_of(stage.writes)))

    def _keep(self, output: DataFrame, tables: Sequence[Table]) -> DataFrame:
        """Cache a stage's output for its readers, and return the part for the groupings of summaries."""
        large = {table.grouping for table in tables if isinstance(table, PackedTable)} & BLOCKS
        output = self._cache(output, is_large=bool(large) or not _LISTS.isdisjoint(tables))
        small = list(dict.fromkeys(table.grouping for table in tables if table.grouping not in large))
        for grouping in large:
            self._written[grouping].append(_rows_for(grouping, output))
        if large:  # The others are cached apart, so that their readers need not scan the large ones.
            is_small = reduce(and_, (output[grouping.name].isNull() for grouping in large))
            output = self._cache(output.where(is_small).select([each.name for each in small]), is_large=False)
        for grouping in small:
            self._written[grouping].append(_rows_for(grouping, output))
        return output

    def _cache(self, frame: DataFrame, is_large: bool) -> DataFrame:
        """Cache a DataFrame on disk.

        A local checkpoint keeps later plans short, but cannot be computed again if an executor is lost. So on
        a cluster, summaries are kept on two executors, and large tables keep their lineage."""
        if runs_locally(self.spark):
            return frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY)
        if not is_large:
            return frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY_2)
        self._cached.append(frame.persist(StorageLevel.DISK_ONLY))
        return frame


def _rows_for(grouping: Grouping, output: DataFrame) -> DataFrame:
    return output.where(output[grouping.name].isNotNull()).select(f"{grouping.name}.*")


def _union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda one, other: one.unionByName(other, allowMissingColumns=True), frames)


def _tables_of(grouping: Grouping) -> list[Table]:
    written = (*EXTRACTED, *(table for stage in STAGES for table in stage.writes))
    return [table for table in written if table.grouping == grouping]


def _run_stage(place: int, timeline: Timeline, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Run the stage with this index in STAGES.

    Only the index is sent, because a table that Spark pickled would be a copy of the real one."""
    stage = STAGES[place]
    key, tables = stage.grouping.key, {table.name: table for table in _tables_of(stage.grouping)}
    slices = (each for batch in batches for each in slices_of(batch, key, tables))
    return in_schema(schema_of(stage.writes), stage.run(groups_in(slices, timeline)))


def schema_of(tables: Sequence[Table]) -> pa.Schema:
    fields: dict[str, list[Any]] = {}
    for table in tables:
        key = [(name, pa.int64()) for name in table.grouping.key]
        fields.setdefault(table.grouping.name, key).append((table.name, table.arrow_type))
    return pa.schema([(name, pa.struct(members)) for name, members in fields.items()])


def in_schema(schema: pa.Schema, written: Iterable[Written]) -> Iterator[pa.RecordBatch]:
    """Give each batch the whole schema, with nulls for the other tables."""
    for table, batch in written:
        kind = schema.field(table.grouping.name).type
        members = _padded(kind, dict(zip(batch.schema.names, batch.columns, strict=True)), len(batch))
        column = pa.StructArray.from_arrays(members, fields=list(kind))
        yield pa.record_batch(_padded(schema, {table.grouping.name: column}, len(batch)), schema)


def _padded(fields: Iterable[pa.Field], columns: dict[str, pa.Array], size: int) -> list[pa.Array]:
    padded = [
        columns.pop(each.name) if each.name in columns else pa.nulls(size, each.type) for each in fields
    ]
    assert not columns, "a stage has written a table that it does not declare"
    return padded
