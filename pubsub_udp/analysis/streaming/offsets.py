"""Encodes a stream's offset, which says how many frames of each capture the stream has covered.

It lists every capture that is still there. A watermark on names or times would be smaller, but would lose a
file that arrives late, and would read an idle file again when it grows."""

import base64
import struct
import zlib
from collections.abc import Mapping
from typing import Final, NamedTuple

from pubsub_udp.analysis.streaming.identity import DIGEST_SIZE, CaptureId
from pubsub_udp.errors import CaptureError

Offset = dict[str, int | str]

_VERSION: Final = 1
_ENTRY: Final = struct.Struct(f"<{DIGEST_SIZE}s{DIGEST_SIZE}sQQ?")


class Position(NamedTuple):
    """Holds a count of frames, and the file's state then. The file is not read again until that changes."""

    frames: int = 0
    size: int = 0
    is_compressed: bool = False


def encode_offset(positions: Mapping[CaptureId, Position]) -> Offset:
    """Return the offset for these positions.

    Its entries are sorted, because Spark compares offsets as text."""
    entries = b"".join(_ENTRY.pack(*capture, *position) for capture, position in sorted(positions.items()))
    return {"version": _VERSION, "captures": base64.b64encode(zlib.compress(entries)).decode()}


def decode_offset(offset: Offset) -> dict[CaptureId, Position]:
    if offset.get("version") != _VERSION:
        raise CaptureError("the checkpoint is from another source, or from a later release of pubsub-udp")
    entries = _ENTRY.iter_unpack(zlib.decompress(base64.b64decode(str(offset["captures"]))))
    return {CaptureId(name, first): Position(*position) for name, first, *position in entries}
