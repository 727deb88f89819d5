"""`pubsub-udp analyze`"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import click

from pubsub_udp.cli.analyze_needs import REPORT_MODULES, require_analysis
from pubsub_udp.cli.analyze_times import Interval, Moment, check_order
from pubsub_udp.text import printable


def _settings(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if not re.match("[^=]+=", value):
            raise click.BadParameter(f"{value!r} is not KEY=VALUE")
    return dict(value.split("=", 1) for value in values)


@click.command(short_help="Measure loss and latency from packet captures.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--port",
    "ports",
    type=click.IntRange(1, 65535),
    metavar="N",
    multiple=True,
    help="Look only at this UDP port. Repeatable. Default: recognise the protocol on any port.",
)
@click.option("--since", type=Moment(), help="Look only at packets from this time on.")
@click.option("--until", type=Moment(), help="Look only at packets before this time.")
@click.option(
    "--interval", type=Interval(), help="Also report over time, in steps such as 10, 100ms, 5m or auto."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document, not findings and tables.")
@click.option("--all", "all_rows", is_flag=True, help="Print every row of the tables, not only the worst.")
@click.option("--out", metavar="DIR", help="Also write an HTML report and Parquet tables to this folder.")
@click.option(
    "--table",
    "tables",
    type=click.Choice(["packets", "datagrams", "messages", "events"]),
    multiple=True,
    help="With --out, also write a table with a row for each packet, datagram, message or event. Repeatable.",
)
@click.option("--master", metavar="URL", help="The Spark cluster to run on. Default: all local cores.")
@click.option(
    "--conf", metavar="KEY=VALUE", multiple=True, callback=_settings, help="A Spark setting. Repeatable."
)
def analyze(
    paths: Sequence[str],
    since: float | None,
    until: float | None,
    interval: float | Literal["auto"] | None,
    as_json: bool,
    all_rows: bool,
    out: str | None,
    tables: Sequence[str],
    **options: Any,
) -> None:
    """Find where and when packets were lost, and why messages were late, from packet captures.

    PATH is a capture from tcpdump, Wireshark or any node's --pcap; or a folder, a glob or a URL.
    Several files are analysed as one capture.

    TIME is seconds from the capture's start (90, 1.5m), epoch seconds (1700000000.5) or ISO 8601
    (2023-11-14T22:13:20Z; local time if it names no zone).

    \b
    Example:
      tcpdump -i any -w run.pcap udp port 50003
      pubsub-udp analyze run.pcap
      pubsub-udp analyze run.pcap --since 60 --until 90 --interval 1 --out report
      pubsub-udp analyze run.pcap --out report --table messages
    """
    check_order(since, until)
    if tables and out is None:
        raise click.UsageError("--table needs --out DIR, the folder to write it to")
    require_analysis(REPORT_MODULES if out is not None else ())
    from pubsub_udp.analysis.report import open_analysis
    from pubsub_udp.cli.analyze_progress import showing_progress

    # Findings and plots say when things happened, so only plain JSON does without intervals.
    step = interval or (None if as_json and out is None else "auto")
    with ExitStack() as stack:
        if out is not None:
            from pubsub_udp.analysis.output.folder import reserved_folder, write_folder

            folder = stack.enter_context(reserved_folder(out))
        with showing_progress() as on_progress:
            opened = open_analysis(
                paths,
                since=since,
                until=until,
                interval=step,
                on_progress=on_progress,
                for_rows=bool(tables),
                **options,
            )
            analysis = stack.enter_context(opened)
        report = analysis.report
        _warn(report, options["ports"], is_limited=since is not None or until is not None)
        try:
            if as_json:
                click.echo(json.dumps(report, indent=2))
            else:
                print_report(report, over_time=interval is not None, all_rows=all_rows)
        finally:  # also when standard output is a closed pipe
            if out is not None:
                page = write_folder(report, folder)
                click.echo(printable(f"wrote {page}, and Parquet tables beside it"), err=True)
        if tables:
            from pubsub_udp.analysis.output.large_tables import write_large_tables

            with showing_progress() as on_progress:
                write_large_tables(analysis, folder, tables, options["ports"], on_progress)
            click.echo(
                printable(f"wrote {', '.join(str(folder / f'{name}.parquet') for name in tables)}"), err=True
            )


def print_report(report: Mapping[str, Any], over_time: bool = False, all_rows: bool = False) -> None:
    from pubsub_udp.cli.analyze_terminal import Terminal

    Terminal(all_rows).show(report, over_time)


def _warn(report: Mapping[str, Any], ports: Sequence[int], is_limited: bool) -> None:
    for file in report["files"]:
        if file["problem"]:
            click.echo(printable(f"warning: {file['path']}: {file['problem']}"), err=True)
    if not report["links"]:
        click.echo(_nothing_found(report["files"], ports, is_limited), err=True)


def _nothing_found(files: Sequence[Mapping[str, Any]], ports: Sequence[int], is_limited: bool) -> str:
    frames, datagrams = (sum(file[name] or 0 for file in files) for name in ("frames", "udp_datagrams"))
    where = f" on port {' or '.join(map(str, ports))}" if ports else ""
    where += " in the time given" if is_limited else ""
    return f"warning: no pubsub-udp traffic{where} among {frames:,} frames, of which {datagrams:,} are UDP"
