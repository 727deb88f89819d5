"""Runs the stages on threads of this process, for captures that Spark would not finish sooner."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Final, TypeVar

from pubsub_udp.analysis.collector import Written
from pubsub_udp.analysis.groups import Group, KeyedSlice, groups_in, slices_of
from pubsub_udp.analysis.pipeline import BLOCKS, Stage, stages_for
from pubsub_udp.analysis.progress import OnProgress
from pubsub_udp.analysis.results import RESULTS
from pubsub_udp.analysis.tables import Grouping, Table
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.splits import Split

# numpy releases the GIL for about two thirds of the work, so further threads would only wait for it.
THREADS: Final = min(os.cpu_count() or 1, 3)
_GROUPS_IN_A_TASK: Final = 16

Extract = Callable[[Split], Iterable[Written]]
_Task = TypeVar("_Task")


class InProcessPipeline:
    def __init__(
        self,
        splits: Sequence[Split],
        extract: Extract,
        timeline: Timeline,
        on_progress: OnProgress = lambda stage, done: None,
    ) -> None:
        self._on_progress = on_progress
        self._timeline = timeline
        self._done: set[Stage] = set()
        self._slices: dict[Grouping, list[KeyedSlice]] = defaultdict(list)
        self._run("decoding", extract, splits)

    def collect(self, tables: Sequence[Table]) -> Group:
        for stage in stages_for(tables):
            if stage not in self._done:
                self._done.add(stage)
                groups = list(
                    groups_in(sorted(self._slices[stage.grouping], key=itemgetter(0)), self._timeline)
                )
                size = _GROUPS_IN_A_TASK if stage.grouping in BLOCKS else max(len(groups), 1)
                tasks = [groups[start : start + size] for start in range(0, len(groups), size)]
                self._run(stage.grouping.name, stage.run, tasks)
        return Group((), self._slices[RESULTS], self._timeline)

    def release(self) -> None:
        self._slices.clear()

    def _run(self, name: str, function: Callable[[_Task], Iterable[Written]], tasks: Sequence[_Task]) -> None:
        self._on_progress(name, 0.0)
        with ThreadPoolExecutor(THREADS) as pool:
            for done, written in enumerate(pool.map(lambda task: list(function(task)), tasks), 1):
                for table, batch in written:
                    self._slices[table.grouping] += slices_of(batch, table.grouping.key, {table.name: table})
                self._on_progress(name, done / len(tasks))
