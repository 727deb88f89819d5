"""Measure the speed, accuracy, scaling and start-up time of `analyze --json`.

It needs Linux, tshark and a quiet machine. Every time is of the whole command, including any start of Spark.
It exits with 1 if a target is missed.
"""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click

from tools.synthesize_capture import compare, synthesize

SMALL = 10_000
TSHARK_FIELDS = ("frame.time_epoch", "ip.src", "udp.srcport", "ip.dst", "udp.dstport", "udp.payload")


class Run(NamedTuple):
    seconds: float
    peak_gib: float


def memory_gib(root: int) -> float:
    """Return the resident memory of a process and its descendants. Pages that they share count for each."""
    children, pages = defaultdict(list), {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = stat.read_text().rpartition(")")[2].split()
            pages[int(stat.parent.name)] = int(fields[21])
            children[int(fields[1])].append(int(stat.parent.name))
    family = [root]
    for member in family:
        family += children[member]
    return sum(pages.get(member, 0) for member in family) * os.sysconf("SC_PAGE_SIZE") / 2**30


def run(command: Sequence[object], output: Path) -> Run:
    peak_gib, start = 0.0, time.monotonic()
    with output.open("wb") as out, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=log)
        while process.poll() is None:
            peak_gib = max(peak_gib, memory_gib(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        if process.returncode:
            log.seek(0)
            raise click.ClickException(f"{command[0]} failed: {log.read().decode(errors='replace')}")
    return Run(time.monotonic() - start, peak_gib)


def analyze(capture: Path, *options: object) -> Run:
    command = [sys.executable, "-m", "pubsub_udp", "analyze", "--json", capture, *options]
    return run(command, capture.with_suffix(".json"))


def judge(figure: str, target: str, met: bool) -> bool:
    click.echo(f"{'ok    ' if met else 'MISSED'} {figure} (target: {target})")
    return met


def await_archive(cache: Path) -> None:
    """Wait for the class archive, which Java writes after the command has ended."""
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        if any(time.time() - draft.stat().st_mtime > 5 for draft in cache.glob("pubsub-udp/*")):
            return
        time.sleep(1)


def check_start(folder: Path) -> bool:
    capture = folder / "small.pcap"
    synthesize(capture, SMALL, topics=5)
    first = analyze(capture, "--master=local[*]").seconds
    await_archive(folder)
    later = analyze(capture, "--master=local[*]").seconds
    click.echo(f"{SMALL:,} packets on Spark: {later:.1f} s, and {first:.1f} s without Java's class archive")
    seconds = statistics.median(analyze(capture).seconds for _ in range(3))
    return judge(f"{SMALL:,} packets: {seconds:.1f} s, the median of 3", "4.9 s", seconds <= 4.9)


def check_scale(folder: Path, packets: int, tshark_packets: int) -> bool:
    tenth, whole = folder / "tenth.pcap", folder / "whole.pcap"
    synthesize(tenth, packets // 10)
    truth = synthesize(whole, packets)
    packets, tshark_packets = truth["packets"], min(tshark_packets, truth["packets"])
    lost = sum(known["lost"] for known in truth["connections"].values())
    size = f"{whole.stat().st_size / 1e9:.2f} GB"
    click.echo(f"{packets:,} packets, {size}, {len(truth['connections'])} connections, {lost:,} lost")
    fields = [word for field in TSHARK_FIELDS for word in ("-e", field)]
    command = ["tshark", "-n", "-r", whole, "-c", tshark_packets, "-T", "fields", *fields]
    os.sync()  # Otherwise the first run competes with the writing of its input.
    short = analyze(tenth, "--master=local[*]")
    # A shared machine's speed drifts by a quarter within minutes, so the two alternate.
    pairs = [(analyze(whole), run(command, Path(os.devnull))) for _ in range(3)]
    click.echo(
        "seconds, analyze and tshark: " + ", ".join(f"{a.seconds:.1f} and {b.seconds:.1f}" for a, b in pairs)
    )
    long, tshark = (
        Run(statistics.median(each.seconds for each in runs), max(each.peak_gib for each in runs))
        for runs in zip(*pairs, strict=True)
    )
    rate, tshark_rate = packets / long.seconds, tshark_packets / tshark.seconds
    click.echo(f"analyze: {long.seconds:.1f} s, {rate:,.0f} packets/s")
    click.echo(
        f"tshark, first {tshark_packets:,} packets: {tshark.seconds:.1f} s, {tshark_rate:,.0f} packets/s"
    )
    wrong, error = compare(json.loads(whole.with_suffix(".json").read_text()), truth)
    on_spark, one_core = (analyze(whole, f"--master=local[{cores}]") for cores in "*1")
    click.echo(
        f"on Spark: {on_spark.seconds:.1f} s,"
        f" {packets / on_spark.seconds / tshark_rate:.1f} times tshark's rate,"
        f" and {on_spark.peak_gib:.2f} GiB; with one worker: {one_core.seconds:.1f} s"
    )
    table = analyze(whole, "--out", folder / "out", "--table=messages")
    table_rate = packets / table.seconds
    growth = on_spark.seconds / short.seconds
    verdicts = [
        judge(f"{rate / tshark_rate:.1f} times tshark's rate", "12", rate >= 12 * tshark_rate),
        judge(
            f"with the table of messages it takes {table.seconds:.1f} s,"
            f" {table_rate / tshark_rate:.1f} times tshark's rate, and {table.peak_gib:.2f} GiB",
            "4",
            table_rate >= 4 * tshark_rate,
        ),
        judge(f"{wrong} wrong counts of loss or deliveries", "0", not wrong),
        judge(f"percentiles within {error:.2%}", "1%", error <= 0.01),
        judge(
            f"on Spark, {growth:.1f} times as long as a tenth of the input, {short.seconds:.1f} s",
            "11",
            growth <= 11,
        ),
        judge(f"{long.peak_gib:.2f} GiB at the peak", "3", max(long.peak_gib, on_spark.peak_gib) <= 3),
    ]
    return all(verdicts)


@click.command(help=__doc__)
@click.option("--packets", type=click.IntRange(SMALL), default=10_000_000, show_default=True)
@click.option("--tshark-packets", type=click.IntRange(1), default=1_000_000, show_default=True)
def main(packets: int, tshark_packets: int) -> None:
    click.echo(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {
            "XDG_CACHE_HOME": folder,
            "PYSPARK_PYTHON": sys.executable,
            "SPARK_LOCAL_IP": "127.0.0.1",
        }
        verdicts = [check_start(Path(folder)), check_scale(Path(folder), packets, tshark_packets)]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
