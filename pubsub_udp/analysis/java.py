"""Checks that there is a Java that Spark can run on, and says what to install if there is none."""

import os
import re
import shutil
import subprocess
import sys
from typing import Final

import pyspark

from pubsub_udp.errors import CaptureError

_MIN_JAVA: Final = 17
# From each release's documentation. A later Spark is trusted with any Java from 17 on.
_JAVA_FOR_SPARK: Final = {"4.0": (17, 21), "4.1": (17, 21), "4.2": (17, 21, 25), "4.3": (17, 21, 25)}


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")  # Spark prefers it to the PATH
    java = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    if home and java is None:
        raise CaptureError(
            f"JAVA_HOME is {home}, which has no bin/java: unset it, or point it to Java {_MIN_JAVA}+"
        )
    version = _java_version(java) if java else None
    if version is None or version < _MIN_JAVA:
        found = "none was found" if version is None else f"{java} is Java {version}"
        raise CaptureError(
            f"this analysis runs on Spark, which needs Java {_MIN_JAVA} or newer, and {found}:"
            f" run `{_java_install_line()}`"
        )
    spark = ".".join(pyspark.__version__.split(".")[:2])
    if (supported := _JAVA_FOR_SPARK.get(spark)) and version > supported[-1]:
        raise CaptureError(
            f"{java} is Java {version}, which is too new: Spark {spark} supports Java"
            f" {', '.join(map(str, supported[:-1]))} and {supported[-1]}. Point JAVA_HOME to one of those;"
            f" `{_java_install_line()}` installs one"
        )


def _java_version(java: str) -> int | None:
    try:
        banner = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(r'version "(?:1\.)?(\d+)', banner)  # Java 8 calls itself 1.8
    return int(match[1]) if match else None


def _java_install_line() -> str:
    if sys.platform == "darwin":
        return "brew install --cask temurin@21"
    if sys.platform == "win32":
        return "winget install EclipseAdoptium.Temurin.21.JRE"
    if shutil.which("dnf"):
        return "sudo dnf install java-21-openjdk-headless"
    return "sudo apt-get install openjdk-17-jre-headless"
