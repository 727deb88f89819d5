"""Parses the options of the `pubsub_udp` data source, which Spark hands over as strings."""

import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, chdir, nullcontext
from typing import Final, NamedTuple

from pubsub_udp.errors import InvalidArgument

_MAX_PORT: Final = 65_535


class Registration(NamedTuple):
    """Holds what `register` saw of the session.

    Spark plans a scan in another process, which has no session."""

    working_directory: str
    parallelism: int

    def in_working_directory(self) -> AbstractContextManager[None]:
        """Resolve relative paths as the caller would. A Spark Connect server may lack that directory."""
        return chdir(self.working_directory) if os.path.isdir(self.working_directory) else nullcontext()


class SourceOptions(NamedTuple):
    paths: list[str]
    ports: list[int]
    split_size: int | None
    max_frames: int | None = None  # the most frames in a micro-batch

    @classmethod
    def parse(cls, options: Mapping[str, str]) -> "SourceOptions":
        split_size = _count(options, "split_size", "byte")
        return cls(
            _paths(options),
            _ports(options.get("ports", "")),
            split_size,
            _count(options, "max_frames_per_trigger", "frame"),
        )


def _paths(options: Mapping[str, str]) -> list[str]:
    """Return the paths. Spark passes one path as `path`, and several as a JSON list in `paths`."""
    try:
        paths = json.loads(options.get("paths", "[]"))
    except ValueError:
        paths = None
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise InvalidArgument("give several paths to load() as a list, and not in the option `paths`")
    if "path" in options:
        paths.append(options["path"])
    if not paths:
        raise InvalidArgument("no capture file was given")
    return paths


def _ports(text: str) -> list[int]:
    """Parse a list of ports. Brackets are allowed, because PySpark passes a list or a tuple as its `str`."""
    words = text.strip("[]() ").replace(",", " ").split()
    if not all(word.isdecimal() and 1 <= int(word) <= _MAX_PORT for word in words):
        raise InvalidArgument(f"`ports` takes numbers from 1 to {_MAX_PORT}, with commas, not {text!r}")
    return [int(word) for word in words]


def _count(options: Mapping[str, str], name: str, unit: str) -> int | None:
    if (text := options.get(name)) is None:
        return None
    if not text.strip().isdecimal() or not int(text):
        raise InvalidArgument(f"`{name}` takes a number of {unit}s, at least 1 {unit}, not {text!r}")
    return int(text)
