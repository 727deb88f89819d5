"""Writes the broker's log to standard error, as text or as lines of JSON, with times and levels.

Every line goes through the queue of `queued_stderr.py`, so the log never holds the broker up. Scripts wait
for a line that starts with `listening on`, and some read only the first line. So in text that line has no
time or level, and ordinary lines are held back until it is written.
"""

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from logging.handlers import MemoryHandler
from typing import Final

import click

from pubsub_udp.broker.logged_event import LoggedEvent
from pubsub_udp.cli import exits
from pubsub_udp.cli.queued_stderr import QueuedWriter, dropped_notice, queued_stderr
from pubsub_udp.errors import InvalidArgument, PubSubError
from pubsub_udp.text import printable

log = logging.getLogger("pubsub_udp")

FORMATS: Final = ("text", "json")
LEVELS: Final = ("debug", "info", "warning", "error")
MAX_HELD: Final = 1000  # lines
_SYSLOG_PRIORITIES: Final = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.DEBUG: 7}
_SYSLOG_INFO: Final = 6


class LineFormatter(logging.Formatter):
    """This makes one line of each record, whatever its text holds."""

    def __init__(self, is_json: bool, is_for_journal: bool) -> None:
        super().__init__()
        self.is_json = is_json
        self.is_for_journal = is_for_journal

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")[:-3] + "Z"
        message = super().format(record)
        if self.is_json:
            fields = record.args if isinstance(record.args, LoggedEvent) else {"event": None}
            line = json.dumps({"time": time, "level": record.levelname.lower(), "message": message, **fields})
        else:
            line = f"{time} {record.levelname} {printable(message)}"
        # The journal takes this prefix off the line, and makes it the entry's priority.
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_INFO)
        return f"<{priority}>{line}" if self.is_for_journal else line

    def format_event(self, level: int, event: LoggedEvent) -> str:
        return self.format(logging.LogRecord(log.name, level, "", 0, "%s", (event,), None))


class BrokerLog:
    def __init__(self, writer: QueuedWriter, formatter: LineFormatter, held: MemoryHandler) -> None:
        self._writer = writer
        self._formatter = formatter
        self._held = held

    def dropped_lines(self) -> int:
        return self._writer.dropped

    def announce_ready(
        self, address: str, metrics_address: str | None, mqtt_urls: Sequence[str] = ()
    ) -> None:
        """Say where the broker listens, at any level of the log, and then hold no line back any more."""
        events = [LoggedEvent(f"listening on {address}", "listening", address=address)]
        if metrics_address:
            url = f"http://{metrics_address}/metrics"
            events.append(LoggedEvent(f"metrics at {url}", "metrics", url=url))
        events += [LoggedEvent(f"MQTT at {url}", "mqtt", url=url) for url in mqtt_urls]
        for event in events:
            line = self._formatter.format_event(logging.INFO, event) if self._formatter.is_json else event
            self._writer.write(f"{line}\n")
        self._held.flushLevel = logging.NOTSET
        self._held.flush()


@contextmanager
def broker_log(log_format: str, level: str) -> Iterator[BrokerLog]:
    """Take over all logging meanwhile, including that of libraries and Python's warnings."""
    formatter = LineFormatter(log_format == "json", _is_stderr_the_journal())

    def notice(count: int) -> str:
        event = LoggedEvent(dropped_notice(count), "log lines dropped", count=count)
        return formatter.format_event(logging.WARNING, event)

    with queued_stderr(notice) as writer:
        output = logging.StreamHandler(writer)
        output.setFormatter(formatter)
        with closing(MemoryHandler(MAX_HELD, logging.WARNING, output)) as held:
            log.setLevel(level.upper())
            logging.root.addHandler(held)
            logging.captureWarnings(True)
            try:
                yield BrokerLog(writer, formatter, held)
            except PubSubError as error:
                if not (formatter.is_json or formatter.is_for_journal):
                    raise  # A person gets the same line as from any other verb.
                log.error("%s", LoggedEvent(str(error), "failed"))
                status = exits.WRONG_USAGE if isinstance(error, InvalidArgument) else exits.FAILED
                raise click.exceptions.Exit(status) from None
            finally:
                logging.captureWarnings(False)
                logging.root.removeHandler(held)


def _is_stderr_the_journal() -> bool:
    """Compare the device and inode too, since a child with another standard error inherits the variable."""
    if not sys.stderr:
        return False
    found = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"
