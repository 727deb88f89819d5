"""Runs the stages in this process, for captures that take less time than Spark needs to start."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter

from pubsub_udp.analysis.collector import Written
from pubsub_udp.analysis.groups import Group, KeyedSlice, groups_in, slices_of
from pubsub_udp.analysis.results import RESULTS
from pubsub_udp.analysis.stages.pipeline import Stage, stages_for
from pubsub_udp.analysis.tables import Grouping, Table
from pubsub_udp.analysis.timeline import Timeline


class InProcessPipeline:
    def __init__(
        self, extracted: Iterable[Written], timeline: Timeline, on_stage: Callable[[str], None]
    ) -> None:
        self._on_stage = on_stage
        self._timeline = timeline
        self._done: set[Stage] = set()
        self._slices: dict[Grouping, list[KeyedSlice]] = defaultdict(list)
        on_stage("decoding")
        self._keep(extracted)

    def collect(self, tables: Sequence[Table]) -> Group:
        for stage in stages_for(tables):
            if stage not in self._done:
                self._done.add(stage)
                self._on_stage(stage.grouping.name)
                slices = sorted(self._slices[stage.grouping], key=itemgetter(0))
                self._keep(stage.run(groups_in(slices, self._timeline)))
        return Group((), self._slices[RESULTS], self._timeline)

    def release(self) -> None:
        self._slices.clear()

    def _keep(self, written: Iterable[Written]) -> None:
        for table, batch in written:
            self._slices[table.grouping] += slices_of(batch, table.grouping.key, {table.name: table})
