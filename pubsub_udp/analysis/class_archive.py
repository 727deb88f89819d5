"""Manages Java's class data sharing archive.

Java starts Spark in far less time from an archive of the classes that an earlier run loaded."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

import pyspark

from pubsub_udp.analysis.keys import fingerprint, hexadecimal

_SETTLED_SECONDS: Final = 3  # Java writes the file in one go, so one this old is whole.


def archive_option() -> str:
    """Return Java's option to use the archive in the user's cache, or to write one.

    Without a cache, return "".

    Java writes the archive as it exits, after this process has, so a later run takes the draft into use."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pubsub-udp"
        folder.mkdir(parents=True, exist_ok=True)
        archive = folder / f"spark-{_installation()}.jsa"
        for draft in folder.glob(f"{archive.stem}.*.draft"):
            if time.time() - draft.stat().st_mtime > _SETTLED_SECONDS:
                draft.replace(archive)
        if archive.exists():
            return f'"-XX:SharedArchiveFile={archive}"'
        if os.access(folder, os.W_OK):
            draft = archive.with_suffix(f".{os.getpid()}.draft")
            return f'"-XX:ArchiveClassesAtExit={draft}"'
    return ""


def _installation() -> str:
    home = os.environ.get("JAVA_HOME")
    java = Path(home, "bin", "java") if home else Path(shutil.which("java") or "java")
    spark = Path(os.environ.get("SPARK_HOME") or Path(pyspark.__file__).parent, "jars")
    return hexadecimal(fingerprint(repr([(path.resolve(), path.stat().st_mtime) for path in (java, spark)])))
