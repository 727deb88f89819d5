"""Takes micro-batches in, and keeps the verdicts, the totals and the Parquet tables up to date."""

import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final

import pyarrow as pa

from pubsub_udp.analysis import results
from pubsub_udp.analysis.following.announcements import Announcements
from pubsub_udp.analysis.following.extraction import FILE_PROGRESS, FRAME_BITS, written_in
from pubsub_udp.analysis.following.incremental import BY_THE_HOUR, HOUR_NS, IncrementalPipeline
from pubsub_udp.analysis.following.state import State
from pubsub_udp.analysis.groups import Key, rows_in
from pubsub_udp.analysis.output.document import completed
from pubsub_udp.analysis.output.parquet import parquet_bytes
from pubsub_udp.analysis.report import REPORT_VERSION
from pubsub_udp.analysis.results import Figures, Section
from pubsub_udp.analysis.stages.clock_faults import merged_faults
from pubsub_udp.analysis.tables import Table
from pubsub_udp.analysis.timeline import Timeline

# The callback gets a verdict's status, the verdict, and the rows of `files` that its evidence and times need.
OnVerdict = Callable[[str, Figures, list[Figures]], None]

_NOTE_FILE: Final = """
    INSERT INTO files VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET
        frames = max(frames, excluded.frames), datagrams = datagrams + excluded.datagrams,
        first_ns = min(first_ns, excluded.first_ns), last_ns = max(last_ns, excluded.last_ns)
"""


class Follower:
    """Runs a live analysis.

    Each method is one transaction, so a crash loses nothing and counts nothing twice."""

    def __init__(self, state: State, timeline: Timeline, out: Path | None, on_verdict: OnVerdict) -> None:
        self._state = state
        self._timeline = timeline
        self._out = out
        self._on_verdict = on_verdict
        self._pipeline = IncrementalPipeline(state, timeline)
        self._announcements = Announcements(state)
        self._lock = threading.Lock()  # Spark calls `add` from a thread of its own
        self._is_written = False

    def add(self, number: int, batches: Iterable[pa.RecordBatch]) -> None:
        """Add a micro-batch, unless it was added before.

        Spark repeats a micro-batch, with the same number, if it crashed before noting it as done."""
        with self._lock, self._state.db as db:
            if number <= self._state.get("micro-batch", -1):
                return
            written = list(written_in(batches))
            files = [
                row for table, b in written if table is FILE_PROGRESS for row in rows_in(FILE_PROGRESS, b)
            ]
            db.executemany(_NOTE_FILE, files)
            self._state.set(
                "latest", latest_ns := max([self._state.get("latest", 0), *(f.last_ns for f in files)])
            )
            self._pipeline.add((each for each in written if each[0] is not FILE_PROGRESS), latest_ns)
            self._state.set("micro-batch", number)

    def refresh(self, now: float | None) -> None:
        """Bring the results up to date, and announce verdicts. Without `now`, leave nothing for later."""
        with self._lock, self._state.db:
            latest_ns = self._state.get("latest", 0)
            changed = self._pipeline.refresh(latest_ns, is_complete=now is None)
            revision = self._announcements.revision
            for status, verdict in self._announcements.update(self._rows(results.VERDICTS), latest_ns, now):
                self._on_verdict(status, verdict, self._files([each["file"] for each in verdict["evidence"]]))
            if self._announcements.revision > revision:
                changed.add((results.VERDICTS, ()))
            if self._out:
                self._write(self._out, changed)

    def report(self) -> dict[str, Any]:
        """Return the JSON document of all that has been read."""
        with self._lock:
            sections = {section.name: self._rows(section) for section in results.SECTIONS}
            sections["verdicts"] = sorted(self._announcements.told(), key=results.VERDICTS.order)
            interval_s = (self._timeline.interval_ns or 0) / 1e9
            document = completed({"files": self._files(), "window": {"interval_s": interval_s}, **sections})
            return {"version": REPORT_VERSION, **document}

    def _rows(self, section: Section, keys: Iterable[Key] | None = None) -> list[Figures]:
        """Return the rows with the real files and frames in them."""
        rows = self._pipeline.rows(section, keys)
        for row in rows:
            for place in (row, *row.get("evidence", ()), *row.get("examples", ())):
                if "frame" in place:
                    place["file"], place["frame"] = self._place(place["frame"])
        return rows

    def _place(self, frame: int) -> tuple[str, int]:
        query = "SELECT path FROM files WHERE id = ? ORDER BY last_ns DESC"
        (path,) = self._state.db.execute(query, (frame >> FRAME_BITS,)).fetchone()
        return path, frame % (1 << FRAME_BITS)

    def _files(self, paths: Sequence[str] | None = None) -> list[Figures]:
        """Return all the rows of `files`, or those with these paths and the earliest and the latest."""
        query = "SELECT path, frames, datagrams, first_ns, last_ns FROM files"
        if paths is not None:
            ends = (
                "first_ns = (SELECT min(first_ns) FROM files) OR last_ns = (SELECT max(last_ns) FROM files)"
            )
            query += f" WHERE path IN ({', '.join('?' * len(paths))}) OR {ends}"
        problems: dict[str, str] = {}
        for fault in merged_faults(self._pipeline.results([results.CLOCK_FAULTS]).rows(results.CLOCK_FAULTS)):
            path, frame = self._place(fault.last_frame)
            problems[path] = (
                f"its clock steps or stands still at frame {frame:,}, which only a batch run corrects"
            )
        rows = (
            {"path": path, "frames": frames, "udp_datagrams": datagrams, "problem": problems.get(path)}
            | {"first_ns": first_ns, "earliest_ns": first_ns, "last_ns": last_ns, "latest_ns": last_ns}
            for path, frames, datagrams, first_ns, last_ns in self._state.db.execute(
                f"{query} ORDER BY first_ns", paths or ()
            )
        )
        return list(completed({"files": list(rows)})["files"])

    def _write(self, out: Path, changed: set[tuple[Table, Key]]) -> None:
        """Replace the files that have changed. The first call writes all, since `out` may be new."""
        for section in results.SECTIONS:
            keys = {key for table, key in changed if table is section}
            if not self._is_written:
                keys |= set(self._state.keys(section)) if section in BY_THE_HOUR else {()}
            for key in keys if section is not results.TIMELINES else ():
                target = out / f"{section.name}.parquet"
                if section in BY_THE_HOUR:
                    target /= f"{datetime.fromtimestamp(key[0] * HOUR_NS // 10**9, UTC):%Y-%m-%dT%H}.parquet"
                rows = (
                    list(self._announcements.told())
                    if section is results.VERDICTS
                    else self._rows(section, [key])
                )
                target.parent.mkdir(parents=True, exist_ok=True)
                draft = target.with_name(f".{target.name}")
                draft.write_bytes(parquet_bytes(rows, section.schema))
                draft.replace(target)
        self._is_written = True
