"""Runs the stages on Spark. Each is one shuffle by its key and one `mapInArrow`, and is a cached DataFrame.

A stage's DataFrame has a struct column for each grouping that it writes to. The struct holds the key and a
field for each table, and is null in the rows that are for another grouping.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import compress
from operator import and_
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, functions

from pubsub_udp.analysis.collector import Written
from pubsub_udp.analysis.deployment import runs_locally
from pubsub_udp.analysis.groups import Group, groups_in, slices_of
from pubsub_udp.analysis.results import RESULTS
from pubsub_udp.analysis.spark_types import from_arrow_schema
from pubsub_udp.analysis.stages.pipeline import EXTRACTED, STAGES, Stage, stages_for
from pubsub_udp.analysis.tables import ArrayTable, Grouping, PackedTable, Table
from pubsub_udp.analysis.timeline import Timeline


class SparkPipeline:
    """It runs a stage when a table first needs it, and keeps the stage's output for all later readers."""

    def __init__(
        self,
        extracted: DataFrame,
        timeline: Timeline,
        watch: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`extracted` has the schema of the EXTRACTED tables. `watch` is entered with each stage's name."""
        self.timeline = timeline
        self._watch = watch
        self.spark = extracted.sparkSession
        self._cached: list[DataFrame] = []
        self._done: set[Stage] = set()
        self._written: dict[Grouping, list[DataFrame]] = defaultdict(list)
        with watch("decoding"):
            self._keep(extracted, EXTRACTED)

    def table(self, table: Table) -> DataFrame:
        """Return a table of results, with a Spark row for each of its rows."""
        cells = self._results([table]).where(functions.col(table.name).isNotNull())
        if isinstance(table, ArrayTable):
            arrays = cells.select(f"{table.name}.*")
            return arrays.select(functions.inline(functions.arrays_zip(*table.columns)))
        return cells.select(functions.inline(table.name))

    def collect(self, tables: Sequence[Table]) -> Group:
        batches = self._results(tables).toArrow().to_batches()
        by_name = {table.name: table for table in tables}
        return Group((), (each for batch in batches for each in slices_of(batch, (), by_name)), self.timeline)

    def release(self) -> None:
        for output in reversed(self._cached):
            output.unpersist()

    def _results(self, tables: Sequence[Table]) -> DataFrame:
        for stage in stages_for(tables):
            if stage not in self._done and (inputs := self._written[stage.grouping]):
                with self._watch(stage.grouping.name):
                    self._keep(self._run(stage, inputs), stage.writes)
            self._done.add(stage)
        names = [table.name for table in tables]
        schema = from_arrow_schema(pa.schema([(table.name, table.arrow_type) for table in tables]))
        nothing = self.spark.range(0).select(
            [functions.lit(None).cast(each.dataType).alias(each.name) for each in schema.fields]
        )
        found = [each for each in self._written[RESULTS] if set(each.columns) & set(names)]
        return _union([nothing, *found]).select(names)

    def _run(self, stage: Stage, inputs: Sequence[DataFrame]) -> DataFrame:
        """Unlike `applyInArrow`, this lets one task add up and batch the output of many small groups."""
        key = stage.grouping.key
        grouped = _union(inputs).repartition(*key).sortWithinPartitions(*key)
        task = partial(_run_stage, STAGES.index(stage), self.timeline)
        return grouped.mapInArrow(task, from_arrow_schema(schema_of(stage.writes)))

    def _keep(self, output: DataFrame, tables: Sequence[Table]) -> None:
        """Compute a stage's output, and note which groupings have rows in it."""
        output = self._cache(output)
        large = {table.grouping for table in tables if isinstance(table, PackedTable)}
        small = list(dict.fromkeys(table.grouping for table in tables if table.grouping not in large))
        for grouping in large:
            self._written[grouping].append(_rows_for(grouping, output))
        if large:  # The others are cached apart, so that their readers need not scan the large ones.
            is_small = reduce(and_, (output[grouping.name].isNull() for grouping in large))
            output = self._cache(output.where(is_small).select([grouping.name for grouping in small]))
        (counts,) = output.agg(*(functions.count(grouping.name) for grouping in small)).collect()
        for grouping in compress(small, counts):
            self._written[grouping].append(_rows_for(grouping, output))

    def _cache(self, frame: DataFrame) -> DataFrame:
        """A local checkpoint keeps later plans short, but would not survive the loss of an executor."""
        if runs_locally(self.spark):
            return frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY)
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
    """A stage is named by its place, because a table that Spark pickled would be a copy of the real one."""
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
