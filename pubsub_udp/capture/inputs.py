"""Turn what a user names (files, folders and patterns, local or as URLs) into capture files."""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Final, NamedTuple
from urllib.parse import quote, unquote

from pyarrow import fs

from pubsub_udp.capture.files import CaptureFile, inspect, named
from pubsub_udp.capture.storage import file_system, identity, is_url, locate
from pubsub_udp.errors import CaptureError

_WILDCARD: Final = re.compile(r"[*?[]")
_ANY_DEPTH: Final = "**"
_READERS: Final = 8  # An object store takes a few round trips for each file's header.


class _Entry(NamedTuple):
    path: str
    is_folder: bool = False
    problem: str | None = None


def find_captures(paths: Iterable[str]) -> list[CaptureFile]:
    """Return each file once: in the order given, and in natural order within a folder or a pattern."""
    distinct: dict[str, _Entry] = {}
    for path in paths:
        for entry in _expand(path):
            distinct.setdefault(identity(entry.path), entry)
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(_capture_file, distinct.values()))


def _capture_file(entry: _Entry) -> CaptureFile:
    return named(entry.path, entry.problem) if entry.problem else inspect(entry.path)


def _expand(path: str) -> list[_Entry]:
    if not path:
        return [_Entry(path, problem="the path is empty")]
    try:
        folder, levels = _split_pattern(path)
        # A local name may hold a wildcard's character, where a URL would have to escape it.
        kind = fs.FileType.NotFound if levels and is_url(path) else _kind(path)
        if kind == fs.FileType.Directory:
            return list(_files_below(path, set())) or [_Entry(path, problem="the folder holds no files")]
        if kind != fs.FileType.NotFound or not levels:
            return [_Entry(path)]
        matches = list(_matches(folder, levels, set())) if _kind(folder) == fs.FileType.Directory else []
        return matches or [_Entry(path, problem="no file matches")]
    except CaptureError as error:
        return [_Entry(path, problem=str(error))]


def _files_below(folder: str, visited: set[str]) -> Iterator[_Entry]:
    if (location := identity(folder)) in visited:
        return
    visited.add(location)
    for name, entry in _list(folder):
        # As in Spark, these are markers and unfinished files.
        if not name.startswith((".", "_")):
            yield from _files_below(entry.path, visited) if entry.is_folder else [entry]


def _matches(folder: str, levels: list[str], visited: set[tuple[str, int]]) -> Iterator[_Entry]:
    if levels in ([], [_ANY_DEPTH]):
        yield from _files_below(folder, set())
        return
    if (visit := (identity(folder), len(levels))) in visited:
        return
    visited.add(visit)
    level, *deeper = levels
    if level == _ANY_DEPTH:
        yield from _matches(folder, deeper, visited)
        deeper = levels
    for name, entry in _list(folder):
        if entry.problem:
            yield entry
        elif fnmatchcase(name, level) and (level.startswith(".") or not name.startswith(".")):
            if entry.is_folder:
                yield from _matches(entry.path, deeper, visited)
            elif not deeper:
                yield entry


def _list(folder: str) -> list[tuple[str, _Entry]]:
    """List a folder's names and entries. One that cannot be listed is its own entry, with the cause."""
    try:
        with file_system(locate(folder)) as (system, path):
            infos = system.get_file_info(fs.FileSelector(path))
            found = [(info.base_name, info.type == fs.FileType.Directory) for info in infos]
    except CaptureError as error:
        return [("", _Entry(folder, problem=str(error)))]
    found.sort(key=lambda child: _natural_order(child[0]))
    return [(name, _Entry(_child(folder, name), is_folder)) for name, is_folder in found]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts x.pcap, x.pcap1, x.pcap2, x.pcap10 as tcpdump wrote them, compressed or not."""
    parts = re.split(r"([0-9]+)", name.removesuffix(".gz"))
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def _kind(path: str) -> fs.FileType:
    with file_system(locate(path)) as (system, inner_path):
        return system.get_file_info(inner_path).type


def _child(folder: str, name: str) -> str:
    if not is_url(folder):
        return os.path.join(folder, name)
    base, mark, options = folder.partition("?")
    return f"{base.removesuffix('/')}/{quote(name)}{mark}{options}"


def _split_pattern(path: str) -> tuple[str, list[str]]:
    """Return the folder before the first wildcard, and the levels after it.

    In a URL, `?` starts the options.
    """
    base, mark, options = path.partition("?") if is_url(path) else (path.replace(os.sep, "/"), "", "")
    after_host = len("/".join(base.split("/")[:3])) if is_url(path) else 0
    wildcard = _WILDCARD.search(base, after_host)
    if wildcard is None:
        return path, []
    cut = base.rfind("/", 0, wildcard.start()) + 1
    levels = [unquote(level) if is_url(path) else level for level in base[cut:].split("/") if level]
    return base[:cut] + mark + options, levels
