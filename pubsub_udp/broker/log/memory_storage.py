"""Implements storage in memory, for a ring without a store, and for the simulator's disks."""

from bisect import bisect_right, insort
from operator import attrgetter
from typing import Final

from pubsub_udp.broker.log.storage import (
    ENTRY_OVERHEAD,
    LARGEST_PRELOADED,
    Changes,
    Contents,
    Entry,
    Erase,
    Job,
    Read,
    Result,
    Segment,
)

_END: Final = attrgetter("end")


class MemoryStorage:
    def __init__(self) -> None:
        self.entries: dict[str, list[Entry]] = {}
        self._tables = Changes()

    def load(self) -> Contents:
        tables = Changes()
        tables.add(self._tables)
        segments = [
            (topic, Segment(entry.end, len(entry.body), entry.born))
            for topic, entries in sorted(self.entries.items())
            for entry in entries
        ]
        history = [
            (topic, entry)
            for topic, summary in sorted(tables.logs.items())
            for entry in self.entries.get(topic, ())
            if summary and entry.end > summary.head.history_start and len(entry.body) <= LARGEST_PRELOADED
        ]
        return Contents(tables, segments, history=history)

    def run(self, job: Job) -> Result:
        for topic, change in job.changes.entries:
            self._change(topic, change)
        for name, changed in vars(job.changes).items():
            table = getattr(self._tables, name)
            for key, value in changed.items() if isinstance(changed, dict) else ():
                if value is None:
                    table.pop(key, None)
                else:
                    table[key] = value
        return Result([self._read(read) for read in job.reads])

    def _change(self, topic: str, change: Entry | Erase) -> None:
        entries = self.entries.setdefault(topic, [])
        if isinstance(change, Entry):
            insort(entries, change, key=_END)
            return
        first = bisect_right(entries, change.after, key=_END)
        del entries[first : bisect_right(entries, change.up_to, key=_END)]
        if not entries:
            del self.entries[topic]

    def _read(self, read: Read) -> list[Entry]:
        entries, found, size = self.entries.get(read.topic, []), [], 0
        for position in range(bisect_right(entries, read.start, key=_END), len(entries)):
            if entries[position].end > read.end or size >= read.size:
                break
            found.append(entries[position])
            size += len(entries[position].body) + ENTRY_OVERHEAD
        return found
