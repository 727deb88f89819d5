"""How the steps of the analysis talk to each other.

Spark's cost is per row, and a capture has millions. So a step packs the rows that it has for one group of a
later step into one *parcel*, and Spark shuffles parcels. Bulk data goes as `Rows`, which are numpy arrays;
small summaries go as `Notes`, which are Python objects.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Final, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis.grouping import group_order
from pubsub_udp.capture.columns import Column

Note = TypeVar("Note")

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
_BATCH_BYTES: Final = 8 << 20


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


@dataclass(frozen=True)
class Notes(Generic[Note]):
    step: str
    name: str


class Inbox:
    """All that was sent to one group, in no particular order."""

    def __init__(self, key: Key, contents: Mapping[str, list[bytes]]) -> None:
        self.key = key
        self._contents = contents

    def rows(self, table: Rows) -> Column:
        return np.frombuffer(b"".join(self._contents.get(table.name, ())), table.dtype)

    def notes(self, table: Notes[Note]) -> list[Note]:
        return [note for content in self._contents.get(table.name, ()) for note in pickle.loads(content)]


class Outbox:
    def __init__(self) -> None:
        self._parcels: list[tuple[str, int, int, int, str, bytes]] = []
        self.size = 0

    def send(self, table: Rows, key: Key, rows: Column) -> None:
        if len(rows):
            self._add(table.step, key, table.name, rows.tobytes())

    def scatter(self, table: Rows, rows: Column, *keys: Column) -> None:
        """Sends each row to the group that its own key names."""
        order, bounds = group_order(*keys)
        content = rows.take(order).tobytes()
        size = table.dtype.itemsize
        leaders = order[bounds[:-1]]
        named = zip(*(column[leaders].astype(np.int64).tolist() for column in keys), strict=True)
        for key, start, end in zip(named, bounds, bounds[1:], strict=False):
            self._add(table.step, Key(*key), table.name, content[start * size : end * size])

    def note(self, table: Notes[Note], key: Key, *notes: Note) -> None:
        self._add(table.step, key, table.name, pickle.dumps(notes))

    def forward(self, step: str, key: Key, contents: Mapping[str, list[bytes]]) -> None:
        for name, parts in contents.items():
            for content in parts:
                self._add(step, key, name, content)

    def drain(self) -> Iterator[pa.RecordBatch]:
        parcels, self._parcels, self.size = self._parcels, [], 0
        if parcels:
            yield pa.RecordBatch.from_arrays(list(zip(*parcels, strict=True)), schema=PARCELS)

    def _add(self, step: str, key: Key, name: str, content: bytes) -> None:
        self._parcels.append((step, *key, name, content))
        self.size += len(content)


Step = Callable[[Inbox, Outbox], None]


def run_steps(steps: Mapping[str, Step], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Runs each group of parcels, sorted by ADDRESS, through its step. Those for later steps pass through."""
    outbox = Outbox()
    for (step, *numbers), parcels in groupby(unpack(batches), lambda parcel: parcel[: len(ADDRESS)]):
        contents = defaultdict(list)
        for *_, name, content in parcels:
            contents[name].append(content)
        if step in steps:
            steps[step](Inbox(Key(*numbers), contents), outbox)
        else:
            outbox.forward(step, Key(*numbers), contents)
        if outbox.size > _BATCH_BYTES:
            yield from outbox.drain()
    yield from outbox.drain()


def read_notes(table: Notes[Note], parcels: Iterable[tuple[Any, ...]]) -> Iterator[Note]:
    for step, *_, name, content in parcels:
        if (step, name) == (table.step, table.name):
            yield from pickle.loads(content)


def unpack(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
