"""Runs the real steps in this process, with a sort in place of Spark's shuffle. It takes milliseconds."""

from functools import partial

import numpy as np

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.in_process import InProcessPipeline
from pubsub_udp.analysis.measurement import measure
from pubsub_udp.analysis.report import run_analysis
from pubsub_udp.analysis.source import inspect_files
from pubsub_udp.analysis.stages import (
    blocks,
    bursts,
    clocks,
    datagrams,
    extract,
    link_bins,
    messages,
    number_block,
    numbering,
    records,
    repairs,
    round_trips,
)
from pubsub_udp.analysis.stages.reading import extract_split
from pubsub_udp.capture.splits import plan_splits, survey
from tests.capture.building import write_pcap

COUNTS = ("published", "delivered", "undelivered")


def _splits(files, split_size):
    return plan_splits(files, split_size, lambda splits: [survey(split) for split in splits])


def report_of(*paths, split_size=1 << 30, ports=(), since=None, until=None, interval=None, plots=False):
    files = inspect_files(paths)
    splits = _splits(files, split_size)
    return run_analysis(InProcessPipeline, files, splits, ports, since, until, interval, plots).report


def _results(table, paths):
    splits = _splits(inspect_files(paths), 1 << 30)

    def start(timeline):
        return InProcessPipeline(splits, partial(extract_split, (), timeline), timeline)

    return measure(start, lambda clocks: None, None, None, None).pipeline.collect([table])


def deliveries_of(*paths):
    """Return the rows that the table of messages is made from, by index."""
    return np.sort(_results(results.DELIVERIES, paths).array(results.DELIVERIES), order="first")


def events_of(*paths, since=None):
    return [results.ConnectionEvent(**row) for row in report_of(*paths, since=since)["events"]]


def use_small_blocks(monkeypatch):
    for module in (
        blocks,
        clocks,
        datagrams,
        extract,
        link_bins,
        numbering,
        number_block,
        bursts,
        repairs,
        round_trips,
    ):
        monkeypatch.setattr(module, "BLOCK", 128)
    for module in (blocks, records):
        monkeypatch.setattr(module, "OVERLAP", 64)
    for module in (extract, records, messages):
        monkeypatch.setattr(module, "INDEX_BLOCK", 100)


def analysed(folder, frames, places, **options):
    """`frames` are by place, and each place gets a file."""
    return report_of(*(write_pcap(folder / place, frames[place]) for place in places), **options)


def without_frames(links):
    """What is the same in any capture of the same traffic."""
    return [
        link | {"examples": None, "first_ns": None, "last_ns": None, "goodput_bps": None} for link in links
    ]


def packets_of(path, ports=()):
    splits = _splits(inspect_files(path), 1 << 30)
    return [row for split in splits for batch in SplitReader(split, ports) for row in batch.to_pylist()]


def link_from(report, src, dst=None):
    """The one link from this address, which may lack its port."""
    (link,) = (
        link
        for link in report["links"]
        if src in (link["src"], link["src"].rpartition(":")[0])
        and dst in (None, link["dst"], link["dst"].rpartition(":")[0])
    )
    return link


def figures(entry, *names):
    return tuple(entry[name] for name in names)
