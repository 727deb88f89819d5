"""Identifies a capture by its name and its first frame.

A ring buffer reuses names, so the name alone is not enough. The name counts without a compressor's suffix,
so a capture stays the same one when `tcpdump -z gzip` compresses it.
"""

import hashlib
from typing import Final, NamedTuple

from pubsub_udp.capture.compressed import Decompressed
from pubsub_udp.capture.files import CaptureFile
from pubsub_udp.capture.frames import DamagedRecord
from pubsub_udp.capture.storage import is_url, open_file, without_secrets

DIGEST_SIZE: Final = 6
_COMPRESSED_SUFFIXES: Final = (".gz", ".zst", ".lz4")


class CaptureId(NamedTuple):
    name: bytes
    first_frame: bytes


def identify(file: CaptureFile) -> CaptureId | None:
    """Return the capture's id, or None if the file has no whole frame yet or is no capture."""
    return found[0] if (found := identify_and_date(file)) else None


def identify_and_date(file: CaptureFile) -> tuple[CaptureId, int] | None:
    """Return the capture's id and the time of its first frame, or None as `identify` does."""
    if file.format is None:
        return None
    format, offset = file.format, file.format.first_record
    with open_file(file.location, file.size) as stored:
        source = Decompressed(stored, file.codec) if file.codec else stored
        try:
            # This reads a record at a time, since pcapng may have other blocks before the first frame.
            while frames := next(format.frames(source, offset, offset + 1), None):
                if len(frames.start):
                    content = frames.data[frames.start[0] : frames.end[0]].tobytes()
                    time_ns = int(frames.time_ns[0])
                    return CaptureId(name_digest(file), _digest(b"%d %b" % (time_ns, content))), time_ns
                format, offset = frames.next_format, frames.next_offset
        except DamagedRecord:
            return None
    return None


def name_digest(file: CaptureFile) -> bytes:
    name, _ = _split_options(without_secrets(file.location))
    for suffix in _COMPRESSED_SUFFIXES:
        name = name.removesuffix(suffix)
    return _digest(name.encode(errors="surrogateescape"))


def compressed_names(location: str) -> list[str]:
    name, options = _split_options(location)
    return [name + suffix + options for suffix in _COMPRESSED_SUFFIXES]


def _split_options(location: str) -> tuple[str, str]:
    name, mark, options = location.partition("?") if is_url(location) else (location, "", "")
    return name, mark + options


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=DIGEST_SIZE).digest()
