"""How the steps of the analysis talk to each other.

Spark's cost is per row, and a capture has millions. So a step packs the rows that it has for one group of a
later step into one *parcel*, and Spark shuffles parcels. Bulk data goes as `Rows`, which are numpy arrays;
totals as `Sums`, which a task adds up before it sends them; and small summaries as `Notes`, which are Python
objects.
"""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Any, Final, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.grouping import factorize, group_order
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.columns import Column

Note = TypeVar("Note")
Parcel = tuple[Any, ...]  # a row of PARCELS

ADDRESS: Final = ("step", "owner", "part", "block")
PARCELS: Final = pa.schema(
    [
        ("step", pa.string()),
        ("owner", pa.int64()),
        ("part", pa.int64()),
        ("block", pa.int64()),
        ("table", pa.string()),
        ("content", pa.binary()),
    ]
)
_FULL_OUTBOX: Final = 24 << 20


class Key(NamedTuple):
    """Names one group of a step. Each step says what the three numbers mean to it."""

    owner: int
    part: int = 0
    block: int = 0


class Rows:
    """A table that `step` takes in, as a structured array with these columns and numpy types."""

    def __init__(self, step: str, name: str, /, **columns: str) -> None:
        self.step = step
        self.name = name
        self.dtype = np.dtype(list(columns.items()))

    def of(self, size: int, /, **columns: Any) -> Column:
        rows = np.empty(size, self.dtype)
        for name in self.dtype.names or ():
            rows[name] = columns[name]
        return rows


class Sums(Rows):
    """Integer columns. Rows that agree in `owner`, which names their group, and in `by` are added up."""

    def __init__(self, step: str, name: str, by: tuple[str, ...], summed: tuple[str, ...]) -> None:
        super().__init__(step, name, **dict.fromkeys(("owner", *by, *summed), "i8"))
        self._by = ("owner", *by)
        self._summed = summed

    def add_up(self, rows: Column) -> Column:
        codes, examples = factorize(*(rows[name] for name in self._by))
        totals = rows.take(examples)
        for name in self._summed:
            totals[name] = np.bincount(codes, rows[name])
        return totals


@dataclass(frozen=True)
class Notes(Generic[Note]):
    step: str
    name: str


class Inbox:
    """All that was sent to one group, in no particular order."""

    def __init__(self, key: Key, contents: Mapping[str, bytes], timeline: Timeline) -> None:
        self.key = key
        self.timeline = timeline
        self._contents = contents

    def rows(self, table: Rows) -> Column:
        return np.frombuffer(self._contents.get(table.name, b""), table.dtype)

    def notes(self, table: Notes[Note]) -> list[Note]:
        return list(_unpickle(self._contents.get(table.name, b"")))


class Outbox:
    """Joins all that is sent to one table of one group, until it is drained."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Any, ...], list[bytes]] = defaultdict(list)
        self._terms: dict[Sums, list[bytes]] = defaultdict(list)
        self._size = 0

    def send(self, table: Rows, key: Key, rows: Column) -> None:
        if len(rows):
            self.forward((table.step, *key, table.name), rows.tobytes())

    def scatter(self, table: Rows, rows: Column, *keys: Column) -> None:
        """Sends each row to the group that its own key names."""
        if not len(rows):
            return
        if all((column == column[0]).all() for column in keys):
            self.send(table, Key(*(int(column[0]) for column in keys)), rows)
            return
        order, bounds = group_order(*keys)
        rows = rows.take(order)
        leaders = order[bounds[:-1]]
        named = zip(*(column[leaders].astype(np.int64).tolist() for column in keys), strict=True)
        for key, (start, end) in zip(named, pairwise(bounds), strict=True):
            self.send(table, Key(*key), rows[start:end])

    def add(self, table: Sums, size: int, /, **columns: Any) -> None:
        if size:
            self._terms[table].append(table.of(size, **columns).tobytes())
            self._size += size * table.dtype.itemsize

    def note(self, table: Notes[Note], key: Key, *notes: Note) -> None:
        self.forward((table.step, *key, table.name), pickle.dumps(notes))

    def forward(self, label: tuple[Any, ...], content: bytes) -> None:
        self._parts[label].append(content)
        self._size += len(content)

    def drain_if_full(self) -> Iterator[pa.RecordBatch]:
        if self._size > _FULL_OUTBOX:
            yield from self.drain()

    def drain(self) -> Iterator[pa.RecordBatch]:
        while self._terms:
            table, terms = self._terms.popitem()
            totals = table.add_up(np.frombuffer(b"".join(terms), table.dtype))
            self.scatter(table, totals, totals["owner"])
        parts, self._parts, self._size = self._parts, defaultdict(list), 0
        if parts:
            # From one buffer, because Arrow's builder would copy every byte several times as it grows.
            sizes = [0, *(sum(map(len, pieces)) for pieces in parts.values())]
            ends = pa.array(np.cumsum(sizes), pa.int32()).buffers()[1]
            buffers = [None, ends, pa.py_buffer(b"".join(chain.from_iterable(parts.values())))]
            contents = pa.Array.from_buffers(pa.binary(), len(parts), buffers)
            yield pa.RecordBatch.from_arrays([*zip(*parts, strict=True), contents], schema=PARCELS)


Step = Callable[[Inbox, Outbox], None]


def run_steps(
    steps: Mapping[str, Step], timeline: Timeline, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Runs each group of parcels, sorted by ADDRESS, through its step. Those for later steps pass through."""
    outbox = Outbox()
    for (step, *numbers), parcels in groupby(unpack(batches), lambda parcel: parcel[: len(ADDRESS)]):
        if step in steps:
            steps[step](Inbox(Key(*numbers), _contents_by_table(parcels), timeline), outbox)
        else:
            for parcel in parcels:
                outbox.forward(parcel[:-1], parcel[-1])
        yield from outbox.drain_if_full()
    yield from outbox.drain()


def _contents_by_table(parcels: Iterable[Parcel]) -> dict[str, bytes]:
    parts = defaultdict(list)
    for *_, name, content in parcels:
        parts[name].append(content)
    return {name: b"".join(contents) for name, contents in parts.items()}


def read_notes(table: Notes[Note], parcels: Iterable[Parcel]) -> Iterator[Note]:
    for step, *_, name, content in parcels:
        if (step, name) == (table.step, table.name):
            yield from _unpickle(content)


def _unpickle(content: bytes) -> Iterator[Any]:
    stream = io.BytesIO(content)
    while stream.tell() < len(content):
        yield from pickle.load(stream)


def unpack(batches: Iterable[pa.RecordBatch]) -> Iterator[Parcel]:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
