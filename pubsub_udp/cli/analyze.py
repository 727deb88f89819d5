"""`pubsub-udp analyze`"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import click

from pubsub_udp.cli import exits
from pubsub_udp.cli.analyze_gate import Condition, parse_condition
from pubsub_udp.cli.analyze_needs import REPORT_MODULES, require_analysis
from pubsub_udp.cli.analyze_times import Interval, Moment, check_order
from pubsub_udp.text import printable


def _settings(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if not re.match("[^=]+=", value):
            raise click.BadParameter(f"{value!r} is not KEY=VALUE")
    return dict(value.split("=", 1) for value in values)


def _message(_context: click.Context, _option: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if value is None:
        return None
    if not (match := re.fullmatch(r"(.+):([0-9]{1,18})", value, re.DOTALL)) or not int(match[2]):
        raise click.BadParameter(f"{value!r} is not TOPIC:INDEX, such as stock:1200; indices count from 1")
    return match[1], int(match[2])


@click.command(short_help="Find from packet captures why messages were late or missing.")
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
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document, not verdicts and tables.")
@click.option("--all", "all_rows", is_flag=True, help="Print every row of the tables, not only the worst.")
@click.option("--out", metavar="DIR", help="Also write an HTML report and Parquet tables to this folder.")
@click.option(
    "--table",
    "tables",
    type=click.Choice(["packets", "datagrams", "messages", "events"]),
    multiple=True,
    help="With --out, also write a table with a row for each packet, datagram or message. Repeatable.",
)
@click.option(
    "--fail-if",
    "conditions",
    metavar="CONDITION",
    callback=lambda _context, _option, texts: [parse_condition(text) for text in texts],
    multiple=True,
    help="Exit with status 3 if this holds, such as 'p99 > 200ms',"
    " 'loss > 1%' or 'verdicts > 0'. Repeatable.",
)
@click.option("--message", metavar="TOPIC:INDEX", callback=_message, help="Tell only this message's story.")
@click.option(
    "--follow", is_flag=True, help="Keep reading a folder of captures, and print verdicts as they come."
)
@click.option("--checkpoint", metavar="DIR", help="With --follow, keep the state here, and resume from it.")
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
    conditions: Sequence[Condition],
    message: tuple[str, int] | None,
    follow: bool,
    checkpoint: str | None,
    **options: Any,
) -> int:
    """Find from packet captures why messages were late or missing, and whose fault it was.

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
      pubsub-udp analyze run.pcap --message stock:1200
      pubsub-udp analyze run.pcap --fail-if 'p99 > 200ms' --fail-if 'verdicts > 0'
      pubsub-udp analyze --follow captures/ --checkpoint state/
    """
    check_order(since, until)
    if tables and out is None:
        raise click.UsageError("--table needs --out DIR, the folder to write it to")
    if checkpoint is not None and not follow:
        raise click.UsageError("--checkpoint needs --follow")
    if follow:
        others = {"--since": since, "--until": until, "--table": tables or None, "--message": message}
        _refuse(
            "--follow",
            others | {"a second PATH": paths[1:] or None, "--interval auto": interval == "auto" or None},
        )
    if message:
        _refuse("--message", {"--out": out, "--fail-if": conditions or None})
    require_analysis(REPORT_MODULES if out is not None and not follow else ())

    def show(report: Mapping[str, Any]) -> None:
        _warn(report, options["ports"], is_limited=since is not None or until is not None)
        if as_json:
            click.echo(
                json.dumps({**report, "timelines": [], "time_sequence": []}, indent=None if follow else 2)
            )
        else:
            print_report(report, over_time=interval is not None, all_rows=all_rows)

    if message:
        _tell_story(paths, message, as_json, since=since, until=until, **options)
        return exits.DONE
    if follow:
        from pubsub_udp.analysis.output.folder import local_folder
        from pubsub_udp.cli.analyze_follow import follow_folder

        assert interval != "auto"
        folder = None if out is None else local_folder(out)
        show(report := follow_folder(paths[0], checkpoint, folder, interval, as_json, **options))
    else:
        # Findings and plots say when things happened, so only plain JSON does without intervals.
        step = interval or (None if as_json and out is None else "auto")
        report = _run(paths, out, tables, show, since=since, until=until, interval=step, **options)
    failures = [failure for condition in conditions if (failure := condition.failure(report))]
    for failure in failures:
        click.echo(printable(f"failed: {failure}"), err=True)
    return exits.MISSED if failures else exits.DONE


def _refuse(option: str, others: Mapping[str, object]) -> None:
    for name, value in others.items():
        if value is not None:
            raise click.UsageError(f"{option} does not go with {name}")


def _run(
    paths: Sequence[str],
    out: str | None,
    tables: Sequence[str],
    show: Callable[[dict[str, Any]], None],
    **options: Any,
) -> dict[str, Any]:
    from pubsub_udp.analysis.output.folder import reserved_folder, write_folder
    from pubsub_udp.analysis.output.large_tables import write_large_tables
    from pubsub_udp.analysis.report import open_analysis
    from pubsub_udp.cli.analyze_progress import showing_progress

    tables = [name for name in tables if name != "events"]  # The folder always has those.
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(reserved_folder(out))
        with showing_progress() as on_progress:
            opened = open_analysis(
                paths, on_progress=on_progress, plots=bool(folder), for_rows=bool(tables), **options
            )
            analysis = stack.enter_context(opened)
        try:
            show(analysis.report)
        finally:  # This also runs when standard output is a closed pipe.
            if folder:
                page = write_folder(analysis.report, folder)
                click.echo(printable(f"wrote {page}, and Parquet tables beside it"), err=True)
        if folder and tables:
            with showing_progress() as on_progress:
                write_large_tables(analysis, folder, tables, options["ports"], on_progress)
            click.echo(
                printable(f"wrote {', '.join(str(folder / f'{name}.parquet') for name in tables)}"), err=True
            )
    return analysis.report


def _tell_story(paths: Sequence[str], message: tuple[str, int], as_json: bool, **options: Any) -> None:
    from pubsub_udp.analysis.report import REPORT_VERSION, open_analysis
    from pubsub_udp.analysis.story import stories
    from pubsub_udp.cli.analyze_progress import showing_progress
    from pubsub_udp.cli.analyze_story import story_lines
    from pubsub_udp.cli.analyze_terminal import Terminal

    with (
        showing_progress() as on_progress,
        open_analysis(paths, on_progress=on_progress, message=message[1], **options) as analysis,
    ):
        _warn(analysis.report, options["ports"], is_limited=False)
        told = stories(analysis, *message)
    if as_json:
        click.echo(json.dumps({"version": REPORT_VERSION, "stories": told}, indent=2))
    else:
        for position, story in enumerate(told):
            Terminal(all_rows=True).print_lines(
                [*[""] * bool(position), *story_lines(analysis.report, story)]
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
