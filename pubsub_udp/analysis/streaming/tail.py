"""Follows a growing capture, and cuts its whole records into splits."""

from typing import NamedTuple

from pubsub_udp.capture.dissection import Dissection
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.fragments import Reassembler
from pubsub_udp.capture.frames import DamagedRecord
from pubsub_udp.capture.splits import Split, read_split


class CountedSplit(NamedTuple):
    split: Split
    last_frame: int


class Tail:
    """Follows one capture file. Each call of `advance` reads only what is new."""

    def __init__(self, file: CaptureFile, split_size: int) -> None:
        assert file.format is not None
        self._split_size = split_size
        self.frames = 0
        self.damage: str | None = None
        self._file = file
        self._is_counted = False
        self._offset, self._format = file.format.first_record, file.format
        self._reassembler = Reassembler()
        self._splits: list[CountedSplit] = []

    def can_advance_to(self, file: CaptureFile) -> bool:
        """Return False if the file has to be read from its start, as a compressed one does when it grows."""
        is_unchanged = self._is_counted and file.size == self._file.size
        return file.location == self._file.location and (is_unchanged or not file.codec)

    def advance(self, file: CaptureFile) -> None:
        """Count the frames up to the file's size. A record that is half written waits for a later call."""
        if self._is_counted and file.size == self._file.size:
            return
        self._file, self._is_counted = file, False
        try:
            while self._read_split(file) and not file.codec:
                pass
        except DamagedRecord as error:
            self.damage = None if "is cut off" in str(error) else str(error)
        self._is_counted = True

    def splits_after(self, frame: int) -> list[CountedSplit]:
        """Return the splits with later frames, and forget the others, since a stream never goes back."""
        self._splits = [each for each in self._splits if each.last_frame > frame]
        return self._splits

    def _read_split(self, file: CaptureFile) -> bool:
        """Add the next split, and return whether the file goes on after it."""
        start, waiting = (
            self._offset,
            tuple(each._replace(content=b"") for each in self._reassembler.waiting()),
        )
        end = min(start + self._split_size, file.size)
        split = Split(file, start, end, first_frame=self.frames + 1, format=self._format, waiting=waiting)
        try:
            for frames in read_split(split):
                self._offset, self._format = frames.next_offset, frames.next_format
                self.frames += len(frames.start)
                Dissection(frames, self._reassembler)  # This keeps the fragments that still wait.
        finally:
            if self.frames >= split.first_frame:
                self._splits.append(CountedSplit(split._replace(end=self._offset), self.frames))
        return start < self._offset < file.size
