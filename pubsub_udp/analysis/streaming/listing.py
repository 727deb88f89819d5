"""Lists the captures that a stream's paths hold at one moment."""

from collections.abc import Sequence

from pyarrow import fs

from pubsub_udp.analysis.streaming.identity import CaptureId, identify_and_date, name_digest
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.inputs import find_captures
from pubsub_udp.capture.storage import file_system
from pubsub_udp.errors import CaptureError


class Listing:
    def __init__(self, paths: Sequence[str]) -> None:
        self.captures: dict[CaptureId, CaptureFile] = {}  # the oldest first
        self._start_ns: dict[CaptureId, int] = {}
        self.unreadable: list[CaptureFile] = []
        self._unidentified_names: set[bytes] = set()
        for file in find_captures(paths):
            self._add(file)
        self.captures = dict(sorted(self.captures.items(), key=lambda each: self._start_ns[each[0]]))
        # An unreadable path that is not a file is a folder that could not be listed, or a pattern without a
        # match.
        self._is_complete = all(map(_is_file, self.unreadable))

    def is_deleted(self, capture: CaptureId) -> bool:
        """Return whether a capture is gone for certain.

        One that is only out of reach must not be read anew."""
        is_hidden = not self._is_complete or capture.name in self._unidentified_names
        return capture not in self.captures and not is_hidden

    def _add(self, file: CaptureFile) -> None:
        try:
            capture, start_ns = identify_and_date(file) or (None, 0)
        except CaptureError as error:
            capture, start_ns, file = None, 0, file._replace(problem=str(error))
        if file.problem:
            self.unreadable.append(file)
        if capture is None:
            self._unidentified_names.add(name_digest(file))
        elif capture not in self.captures or not file.codec:
            # While gzip runs, both files exist, and only the original is whole.
            self.captures[capture], self._start_ns[capture] = file, start_ns


def _is_file(file: CaptureFile) -> bool:
    try:
        with file_system(file.location) as (system, path):
            return bool(system.get_file_info(path).type == fs.FileType.File)
    except CaptureError:
        return False
