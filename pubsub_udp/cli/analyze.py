"""The `analyze` verb."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pubsub_udp.errors import CaptureError

_MODULES: Final = ("numpy", "pandas", "pyarrow", "pyspark")
_MIN_JAVA: Final = 17
_UNKNOWN: Final = "?"

_LINK_COUNTS: Final = {
    "sent": "sent",
    "lost": "lost",
    "lost_before": "before",
    "lost_after": "after",
    "undecided": "undecided",
    "missed_by_capture": "missed",
}
_LINK_TROUBLES: Final = {"retransmitted": "resent", "duplicated": "duplicated", "reordered": "reordered"}
_TOPIC_COUNTS: Final = ("published", "delivered", "undelivered")
_PERCENTILES: Final = ("p50", "p90", "p99", "max")


def _settings(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if not re.match("[^=]+=", value):
            raise click.BadParameter(f"{value!r} is not KEY=VALUE")
    return dict(value.split("=", 1) for value in values)


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--port",
    "ports",
    type=click.IntRange(1, 65535),
    metavar="N",
    multiple=True,
    help="Look only at this UDP port. Repeatable. Default: recognise the protocol on any port.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document, not tables.")
@click.option("--master", metavar="URL", help="The Spark cluster to run on. Default: all local cores.")
@click.option(
    "--conf", metavar="KEY=VALUE", multiple=True, callback=_settings, help="A Spark setting. Repeatable."
)
def analyze(
    paths: Sequence[str], ports: Sequence[int], as_json: bool, master: str | None, conf: dict[str, str]
) -> None:
    """Measure loss, round trips and latency from packet captures.

    PATH is a pcap file from tcpdump, or from any node's --pcap. Several files are analysed as one capture.

    \b
    Example:
      tcpdump -i any -w run.pcap udp port 50003
      pubsub-udp analyze run.pcap
    """
    require_analysis()
    from pubsub_udp import analysis

    report = analysis.analyze(paths, ports=ports, master=master, conf=conf)
    for file in report["files"]:
        if file["problem"]:
            click.echo(_printable(f"warning: {file['path']}: {file['problem']}"), err=True)
    if not report["links"]:
        click.echo(_nothing_found(report["files"], ports), err=True)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        print_report(report)


def require_analysis() -> None:
    """Raises CaptureError, saying what to install, unless Spark can run."""
    if missing := [name for name in _MODULES if importlib.util.find_spec(name) is None]:
        raise CaptureError(
            f"the analysis needs {', '.join(missing)}: run `pip install 'pubsub-udp[analysis]'`"
        )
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
            f"the analysis needs Java {_MIN_JAVA} or newer, and {found}: run `{_java_install_line()}`"
        )


def print_report(report: Mapping[str, Any]) -> None:
    tables = [_files_table(report["files"])]
    if report["links"]:
        tables += [_loss_table(report["links"]), _timing_table(report["links"])]
    if report["topics"]:
        tables.append(_topics_table(report["topics"]))
    console = Console(highlight=False)
    # A narrow terminal may wrap lines, but must not cut figures short.
    unlimited = console.options.update_width(sys.maxsize)
    console.width = max(
        console.width, *(console.measure(table, options=unlimited).maximum for table in tables)
    )
    for place, table in enumerate(tables):
        if place:
            console.print()
        console.print(table)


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


def _nothing_found(files: Sequence[Mapping[str, Any]], ports: Sequence[int]) -> str:
    frames, datagrams = (sum(file[name] or 0 for file in files) for name in ("frames", "udp_datagrams"))
    where = f" on port {' or '.join(map(str, ports))}" if ports else ""
    return f"warning: no pubsub-udp traffic{where} among {frames:,} frames, of which {datagrams:,} are UDP"


def _files_table(files: Sequence[Mapping[str, Any]]) -> Table:
    table = _table("Files", ["file"], ["frames", "UDP datagrams", "UDP bytes", "seconds"])
    for file in files:
        seconds = (
            _UNKNOWN if file["first_ns"] is None else f"{(file['last_ns'] - file['first_ns']) / 1e9:.3f}"
        )
        counts = (_count(file[name]) for name in ("frames", "udp_datagrams", "udp_payload_bytes"))
        _add_row(table, file["path"], *counts, seconds)
    return table


def _loss_table(links: Sequence[Mapping[str, Any]]) -> Table:
    headings = list(_LINK_COUNTS.values())
    headings.insert(2, "loss")
    table = _table(
        "Loss, in datagrams (before and after the capture point)", ["client", "from", "to"], headings
    )
    for link in links:
        counts = [_count(link[name]) for name in _LINK_COUNTS]
        judged = link["sent"] - link["undecided"]
        counts.insert(2, f"{link['lost'] / judged:.2%}" if judged and link["lost"] is not None else _UNKNOWN)
        _add_row(table, *_link_name(link), *counts)
    return table


def _timing_table(links: Sequence[Mapping[str, Any]]) -> Table:
    headings = [*_LINK_TROUBLES.values(), *_PERCENTILES]
    table = _table("Recovery, in datagrams, and round trips, in ms", ["client", "from", "to"], headings)
    for link in links:
        counts = (_count(link[name]) for name in _LINK_TROUBLES)
        _add_row(table, *_link_name(link), *counts, *_milliseconds(link["rtt_ms"]))
    return table


def _topics_table(topics: Sequence[Mapping[str, Any]]) -> Table:
    table = _table("Topics, in messages, and latency, in ms", ["topic"], [*_TOPIC_COUNTS, *_PERCENTILES])
    for topic in topics:
        counts = (_count(topic[name]) for name in _TOPIC_COUNTS)
        _add_row(table, topic["name"], *counts, *_milliseconds(topic["latency_ms"]))
    return table


def _table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for heading in labels:
        table.add_column(heading)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _add_row(table: Table, *cells: str) -> None:
    table.add_row(*(Text(_printable(cell)) for cell in cells))


def _link_name(link: Mapping[str, Any]) -> tuple[str, str, str]:
    unnamed = link["connection"] or f"({link['dialect']})"
    return link["client"] or unnamed, link["src"], link["dst"]


def _printable(text: str) -> str:
    """Names come from the network, and must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _count(value: int | None) -> str:
    return _UNKNOWN if value is None else f"{value:,}"


def _milliseconds(percentiles: Mapping[str, float] | None) -> list[str]:
    return [f"{percentiles[name]:,.2f}" if percentiles else _UNKNOWN for name in _PERCENTILES]
