"""Opens a session on a Spark Connect server, for a master of the form `sc://host:port`."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Final
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from pubsub_udp.errors import CaptureError

_DEFAULT_PORT: Final = 15002
_CONNECT_SECONDS: Final = 10
_INSTALL: Final = "run `pip install 'pyspark[connect]'`"


@contextmanager
def connect_session(url: str, conf: Mapping[str, str]) -> Iterator[SparkSession]:
    if find_spec("grpc") is None:
        raise CaptureError(f"Spark Connect needs grpcio: {_INSTALL}")
    _check_reachable(url)
    variables = set(os.environ)
    try:
        try:
            spark = SparkSession.builder.remote(url).create()
        except ImportError as error:
            raise CaptureError(f"Spark Connect lacks a package: {_INSTALL} ({error})") from error
        try:
            for key, value in conf.items():
                spark.conf.set(key, value)  # The builder would only warn of a setting that it cannot make.
            yield spark
        finally:
            spark.stop()
    finally:
        # PySpark marks the process as a Connect client in the environment, which would break a later local
        # session.
        for name in os.environ.keys() - variables:
            if name.startswith("SPARK_"):
                del os.environ[name]


def _check_reachable(url: str) -> None:
    """Fail at once if nothing listens, because PySpark would retry in silence for ten minutes."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        host = None
    if not host:
        raise CaptureError("a Spark Connect address has the form sc://HOST:PORT")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise CaptureError(f"no Spark Connect server at {host}:{port}: {error.strerror or error}") from error
