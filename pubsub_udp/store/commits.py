"""A small file beside the database counts its commits, to show when the database has gone back in time.

SQLite drops a damaged frame of its write-ahead log, and all that follow it, without a word. The file is
written after each commit and is not synced, so it can be behind the database, but never ahead of a sound one.
"""

from contextlib import suppress
from pathlib import Path
from struct import Struct, error
from typing import Final, NamedTuple
from zlib import crc32

COMMITS: Final = "commits"
_COUNTS: Final = Struct(">QQ")
_RECORD: Final = Struct(f">{_COUNTS.size}sI")


class Commits(NamedTuple):
    latest: int = 0
    of_subscriptions: int = 0  # the latest that changed a subscription's record


def read_commits(folder: Path) -> Commits:
    """Return what the file says. One that is missing or damaged proves nothing, and counts as zero."""
    with suppress(OSError, error):
        counts, checksum = _RECORD.unpack_from((folder / COMMITS).read_bytes())
        if crc32(counts) == checksum:
            return Commits._make(_COUNTS.unpack(counts))
    return Commits()


def describe_lost_commits(found: Commits, expected: Commits) -> str | None:
    if found.latest >= expected.latest:
        return None
    if not found.latest:
        return f"the database has vanished or was emptied, and all its {expected.latest:,} commits are lost"
    return (
        f"the database has gone back in time, and lacks the last {expected.latest - found.latest:,} of its"
        f" {expected.latest:,} commits; its write-ahead log was damaged, or an old copy was put back"
    )


class CommitsFile:
    def __init__(self, folder: Path) -> None:
        (folder / COMMITS).touch()
        self._file = (folder / COMMITS).open("r+b", buffering=0)
        self.close = self._file.close

    def write(self, commits: Commits) -> None:
        counts = _COUNTS.pack(*commits)
        with suppress(OSError):  # The commit itself is safe, and a file that is behind does no harm.
            self._file.seek(0)
            self._file.write(_RECORD.pack(counts, crc32(counts)))
