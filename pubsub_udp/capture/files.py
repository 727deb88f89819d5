"""Recognises a capture file by its content, whatever its name."""

from collections.abc import Callable
from typing import Final, NamedTuple

from pubsub_udp.capture import pcap
from pubsub_udp.capture.frames import Format
from pubsub_udp.capture.storage import Source, locate, open_source
from pubsub_udp.errors import CaptureError

_NAMES: Final = {
    **dict.fromkeys(pcap.MAGICS, "pcap"),
    b"\x0a\x0d\x0d\x0a": "pcapng",
    b"\x1f\x8b": "gzip",
    b"snoop\0\0\0": "snoop",
}
_READERS: Final[dict[str, Callable[[Source], Format]]] = {"pcap": pcap.Pcap.open}
_CURES: Final = {"pcapng": "; convert it with `editcap -F nsecpcap`", "gzip": "; unpack it first"}


class CaptureFile(NamedTuple):
    """A file has either a `format` to read it with, or a `problem`."""

    path: str  # as it was given
    location: str
    size: int = 0
    format_name: str | None = None
    format: Format | None = None
    problem: str | None = None


def inspect(path: str) -> CaptureFile:
    file = CaptureFile(path, locate(path))
    try:
        with open_source(file.location) as source:
            name = _format_name(source)
            file = file._replace(size=source.size, format_name=name)
            if name not in _READERS:
                raise CaptureError(f"the {name} format is not supported{_CURES.get(name, '')}")
            return file._replace(format=_READERS[name](source))
    except CaptureError as error:
        return file._replace(problem=str(error))


def _format_name(source: Source) -> str:
    data, size = source.read(0, max(map(len, _NAMES)))
    for magic, name in _NAMES.items():
        if data[:size].tobytes().startswith(magic):
            return name
    raise CaptureError("not a packet capture" if size else "the file is empty")
