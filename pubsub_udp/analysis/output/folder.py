"""Writes the folder of `--out`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from pubsub_udp.analysis.figures import Report
from pubsub_udp.analysis.output.document import completed
from pubsub_udp.analysis.results import SCHEMAS
from pubsub_udp.errors import CaptureError, InvalidArgument

PAGE: Final = "report.html"
TABLES: Final = {name: f"{name}.parquet" for name in SCHEMAS}


@contextmanager
def reserved_folder(name: str) -> Iterator[Path]:
    """Check that the folder can be written, before the long wait for results. Leave no new, empty folder."""
    folder = local_folder(name)
    new = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    try:
        _prepare(folder)
        yield folder
    finally:
        for each in new:
            with suppress(OSError):
                each.rmdir()


def write_folder(report: Report, folder: str | Path) -> Path:
    """Write the Parquet tables and the HTML report, over any earlier ones. Return the report's path."""
    # Executors import this package too, and have neither Jinja2 nor matplotlib.
    from pubsub_udp.analysis.output.page import html_page
    from pubsub_udp.analysis.output.parquet import parquet_bytes

    report, folder = completed(report), local_folder(os.fspath(folder))
    contents = {TABLES[name]: parquet_bytes(report[name], schema) for name, schema in SCHEMAS.items()}
    contents[PAGE] = html_page(report).encode()
    # Earlier results are replaced only when all the new ones are on disk, so a full disk mixes no runs.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as drafts:
            for name, data in contents.items():
                Path(drafts, name).write_bytes(data)
            for name in contents:
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise CaptureError(f"cannot write to {folder}: {error.strerror or error}") from error
    return folder / PAGE


def local_folder(name: str) -> Path:
    if not name or "://" in name:
        raise InvalidArgument(f"cannot write to {name!r}: give a local folder")
    return Path(name)


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise InvalidArgument(f"cannot write to {folder}: {cause}; give --out another folder") from error
    for name in (PAGE, *TABLES.values()):
        if (folder / name).is_dir():
            raise InvalidArgument(f"cannot write {folder / name}: it is a folder; give --out another folder")
