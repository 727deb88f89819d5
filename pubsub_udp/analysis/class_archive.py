"""Java starts Spark in far less time from an archive of the classes that an earlier run loaded."""

import atexit
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Final

import pyspark

from pubsub_udp.analysis.grouping import fingerprint, hexadecimal

_WRITING_SECONDS: Final = 60


class ClassArchive:
    """One for each Java and Spark, in the user's cache. Without a cache, Spark just starts slower."""

    def __init__(self) -> None:
        self.java_option = ""
        self._draft: Path | None = None
        with suppress(OSError, RuntimeError):
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pubsub-udp"
            folder.mkdir(parents=True, exist_ok=True)
            self._path = folder / f"spark-{_installation()}.jsa"
            if self._path.exists():
                self.java_option = f'"-XX:SharedArchiveFile={self._path}"'
            elif os.access(folder, os.W_OK):
                self._draft = self._path.with_suffix(f".{os.getpid()}")
                self.java_option = f'"-XX:ArchiveClassesAtExit={self._draft}"'

    def keep_at_exit(self, java: "subprocess.Popen[bytes]") -> None:
        if self._draft is not None:
            atexit.register(self._keep, java, self._draft)

    def _keep(self, java: "subprocess.Popen[bytes]", draft: Path) -> None:
        """Java writes the archive as it exits, which it does when its standard input ends."""
        assert java.stdin is not None
        with suppress(OSError, subprocess.TimeoutExpired):
            java.stdin.close()
            if java.wait(_WRITING_SECONDS) == 0:
                draft.replace(self._path)
        draft.unlink(missing_ok=True)


def _installation() -> str:
    home = os.environ.get("JAVA_HOME")
    java = Path(home, "bin", "java") if home else Path(shutil.which("java") or "java")
    spark = Path(os.environ.get("SPARK_HOME") or Path(pyspark.__file__).parent, "jars")
    return hexadecimal(fingerprint(repr([(path.resolve(), path.stat().st_mtime) for path in (java, spark)])))
