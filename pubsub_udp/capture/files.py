"""Recognise a capture file by its content, whatever its name."""

from collections.abc import Callable
from typing import Final, NamedTuple

from pubsub_udp.capture import pcap, pcapng
from pubsub_udp.capture.compressed import CODECS, Decompressed
from pubsub_udp.capture.frames import Format
from pubsub_udp.capture.storage import Source, locate, open_file, without_secrets
from pubsub_udp.errors import CaptureError

_READERS: Final[dict[str, Callable[[Source], Format]]] = {
    "pcap": pcap.Pcap.open,
    "pcapng": pcapng.Pcapng.open,
}
_OTHER_CAPTURES: Final = {
    b"snoop\0\0\0": "snoop",
    b"\x34\xcd\xb2\xa1": "modified pcap",
    b"\xa1\xb2\xcd\x34": "modified pcap",
    b"GMBU": "Network Monitor",
}
_ARCHIVES: Final = {
    **CODECS,
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
}
_NAMES: Final = {**dict.fromkeys(pcap.MAGICS, "pcap"), pcapng.MAGIC: "pcapng", **_OTHER_CAPTURES, **_ARCHIVES}


class CaptureFile(NamedTuple):
    """A file has either a `format` to read it with, or a `problem`."""

    path: str  # as it was given, to be shown
    location: str
    size: int = 0  # as it is stored
    format_name: str | None = None
    format: Format | None = None
    problem: str | None = None
    codec: str | None = None  # If it is compressed, offsets count the bytes that it holds.


def named(path: str, problem: str | None = None) -> CaptureFile:
    return CaptureFile(without_secrets(path), locate(path), problem=problem)


def inspect(path: str) -> CaptureFile:
    file, unpacked = named(path), None
    try:
        with open_file(file.location) as stored:
            file = file._replace(size=stored.size)
            file = file._replace(format_name=_format_name(stored))
            if (codec := str(file.format_name)) in CODECS.values():
                unpacked = Decompressed(stored, codec)
                file = file._replace(format_name=_format_name(unpacked), codec=codec)
            return file._replace(format=_reader(str(file.format_name))(unpacked or stored))
    except CaptureError as error:
        return file._replace(problem=(unpacked and unpacked.problem) or str(error))


def _format_name(source: Source) -> str:
    data, size = source.read(0, max(map(len, _NAMES)))
    for magic, name in _NAMES.items():
        if data[:size].tobytes().startswith(magic):
            return name
    raise CaptureError("not a packet capture" if size else "the file is empty")


def _reader(name: str) -> Callable[[Source], Format]:
    if name in _READERS:
        return _READERS[name]
    cure = "unpack it first" if name in _ARCHIVES.values() else "convert it with `editcap -F pcapng`"
    raise CaptureError(f"the {name} format is not supported; {cure}")
