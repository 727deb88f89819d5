"""Reads captures as the analysis does, in this process."""

import contextlib
from typing import NamedTuple

from pubsub_udp.analysis.decoding.reader import SplitReader
from pubsub_udp.capture.files import inspect
from pubsub_udp.capture.frames import DamagedRecord
from pubsub_udp.capture.splits import plan_splits, read_datagrams, survey
from pubsub_udp.capture.totals import file_entry

WHOLE = 1 << 40


class Seen(NamedTuple):
    frame: int
    time_ns: int
    source: str
    destination: str
    size: int
    payload: bytes


def splits_of(path, split_size=WHOLE, rounds=None):
    def surveyor(splits):
        if rounds is not None:
            rounds.append(splits)
        return [survey(split) for split in splits]

    return plan_splits([inspect(str(path))], split_size, surveyor)


def entry_of(path, split_size=WHOLE):
    """The file's part of the report."""
    readers = [SplitReader(split) for split in splits_of(path, split_size)]
    for reader in readers:
        list(reader)
    return file_entry(inspect(str(path)), [reader.totals.summary() for reader in readers])


def skipped_of(path, split_size=WHOLE):
    """Return the skipped frames by name, after checking that every frame is accounted for."""
    entry = entry_of(path, split_size)
    skipped = {each["what"]: each["frames"] for each in entry["skipped"]}
    assert entry["udp_datagrams"] + sum(skipped.values()) == entry["frames"]
    return skipped


def datagrams_of(path, split_size=WHOLE, rounds=None):
    """All UDP before any damage."""
    found = []
    for split in splits_of(path, split_size, rounds):
        first_frame = split.first_frame
        with contextlib.suppress(DamagedRecord):
            for frames, udp in read_datagrams(split):
                for row, frame in enumerate(udp.frame.tolist()):
                    addresses = udp.source.text(row), udp.destination.text(row)
                    payload = udp.data[udp.start[row] : udp.captured_end[row]].tobytes()
                    size = udp.end[row] - udp.start[row]
                    found.append(Seen(first_frame + frame, frames.time_ns[frame], *addresses, size, payload))
                first_frame += len(frames.start)
    return found


def payloads_of(path, split_size=WHOLE):
    return [seen.payload for seen in datagrams_of(path, split_size)]
