"""Runs the real steps in this process, with a sort in place of Spark's shuffle. It takes milliseconds."""

from functools import partial

import numpy as np
import pyarrow as pa

from pubsub_udp.analysis import results
from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.analysis.parcels import ADDRESS, PARCELS, run_steps, unpack
from pubsub_udp.analysis.report import build_report
from pubsub_udp.analysis.source import inspect_files
from pubsub_udp.analysis.steps import (
    blocks,
    bursts,
    evidence,
    messages,
    number_block,
    numbering,
    records,
    repairs,
    round_trips,
)
from pubsub_udp.analysis.steps.pipeline import DELIVERY_ROUNDS, LINK_ROUNDS
from pubsub_udp.analysis.steps.reading import split_evidence
from pubsub_udp.analysis.timeline import Timeline
from pubsub_udp.capture.splits import plan_splits, survey
from tests.capture.building import write_pcap

COUNTS = ("published", "delivered", "undelivered")


def _splits(files, split_size):
    return plan_splits(files, split_size, lambda splits: [survey(split) for split in splits])


def _run(_, splits, read, rounds, timeline):
    parcels = [batch for position, split in enumerate(splits) for batch in read(position, split)]
    for steps in rounds:
        shuffled = pa.Table.from_batches(parcels, PARCELS).sort_by([(name, "ascending") for name in ADDRESS])
        parcels = list(run_steps(steps, timeline, shuffled.to_batches()))
    return list(unpack(parcels))


def report_of(*paths, split_size=1 << 30, ports=(), since=None, until=None, interval=None):
    files = inspect_files(paths)
    return build_report(_run, files, _splits(files, split_size), ports, since, until, interval)


def deliveries_of(*paths):
    """Return the rows that the table of messages is made from, by index."""
    splits, read = _splits(inspect_files(paths), 1 << 30), partial(split_evidence, (), Timeline())
    parcels = _run("", splits, read, [*LINK_ROUNDS, *DELIVERY_ROUNDS], Timeline())
    contents = (content for *_, table, content in parcels if table == results.DELIVERIES.name)
    return np.sort(np.frombuffer(b"".join(contents), results.DELIVERIES.dtype), order="first")


def use_small_blocks(monkeypatch):
    for module in (blocks, evidence, numbering, number_block, bursts, repairs, round_trips):
        monkeypatch.setattr(module, "BLOCK", 128)
    for module in (blocks, records):
        monkeypatch.setattr(module, "OVERLAP", 64)
    for module in (evidence, records, messages):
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
