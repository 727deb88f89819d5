"""tshark with our dissector shares only the layouts with the analysis's decoder, so each checks the other."""

import re
import shlex
import subprocess
from pathlib import Path
from random import Random

import pytest

from pubsub_udp.wire import control
from pubsub_udp.wire.batch import Contents, encode_batch
from pubsub_udp.wire.classic import ClassicPacket, encode_classic
from pubsub_udp.wire.datagram import encode_plain
from pubsub_udp.wire.header import RETRANSMISSION, Kind
from pubsub_udp.wireshark.generate import dissector
from tests.analysis.without_spark import packets_of
from tests.capture.traffic import broker_traffic
from tests.ecosystem.compact_traffic import long_link_traffic
from tests.ecosystem.dissecting import FIELDS, capture_of, needs_tshark, record, tshark_environment

ROOT = Path(__file__).parents[2]
DISSECTOR = ROOT / "tools" / "wireshark" / "pubsub_udp.lua"


def test_the_shipped_dissector_is_that_of_the_layouts():
    assert DISSECTOR.read_text() == dissector(), "run `make dissector`"


@needs_tshark
@pytest.mark.parametrize("snap_length", [262_144, 128])
def test_tshark_and_our_decoder_agree_on_every_packet_on_any_port(tmp_path, tshark, snap_length):
    payloads = [sent.payload for sent in broker_traffic(offload=True)]
    path = capture_of(tmp_path / "a", payloads, snap_length=snap_length)
    ours = [[] for _ in payloads]
    for packet in packets_of(path):
        ours[packet["frame"] - 1].append(packet)
    others = ["connection", "sequence", "sequence_high", "flags", "ack.ranges.arrived", "malformed"]
    frames = tshark(path, *FIELDS.values(), *others)

    assert all(ours)
    for packets, theirs in zip(ours, frames, strict=True):
        numbers = {name: [int(value, 0) for value in values] for name, values in theirs.items()}
        for column, name in FIELDS.items():
            values = [packet[column] for packet in packets if packet[column] is not None]
            # tshark also shows the first fields of a body that is cut off, where we show none.
            assert values == numbers[name][: len(values) if snap_length == 128 else None]
        sequences = zip(numbers["kind"], numbers["sequence_high"], numbers["sequence"], strict=True)
        # A compact ACK has a count in its sequence byte, which the analysis does not call a sequence.
        expected = [high << 8 | low if kind > Kind.NAK else 0 for kind, high, low in sequences]
        assert [packet["sequence"] for packet in packets] == expected
        assert [int(packet["connection"], 16) for packet in packets] == numbers["connection"]
        resent = [bool(flags & RETRANSMISSION) for flags in numbers["flags"]]
        assert [packet["retransmission"] for packet in packets] == resent
        ranges = [one["arrived"] for packet in packets for one in packet["ack_ranges"] or ()]
        assert ranges == numbers["ack.ranges.arrived"][: len(ranges) if snap_length == 128 else None]
        assert not theirs["malformed"]


@needs_tshark
def test_lists_names_and_messages_are_fields(tmp_path, tshark):
    subscribe = control.Subscribe(1, 2, ["a/+", "ü"], cursors=[control.Cursor(5, 6), control.Cursor(7, 8)])
    contents = Contents([b"ab", b"c"], [b'{"p":1}', b"{}"], [0, 1500])
    payloads = [
        record(Kind.SUBSCRIPTION, control.SUBSCRIPTION.encode(subscribe)),
        record(Kind.CREATION, control.CREATION.encode(control.Creation("stock"))),
        record(Kind.PUBLICATION, encode_batch(9, 1, 0, b"probe", contents) + b"\xee"),
        record(Kind.MESSAGE, control.OUTCOME.encode(control.Outcome(1, body=b"too long"))[:-1]),
        encode_plain(63, 0, 7, 1, 0, b"\x01"),
        encode_classic(ClassicPacket(Kind.CREATION, 3, 4, b"weather"), padded=True),
    ]
    expected = [
        {"subscription.patterns": ["a/+", "ü"], "subscription.cursors.reached": ["6", "8"]},
        {"creation.name": ["stock"]},
        {"publication.attributes": ['{"p":1}', "{}"], "publication.payloads": ["6162", "63"]}
        | {"publication.delays_us": ["0", "1500"], "topic_name": ["stock"], "rest": ["ee"]},
        {"message.text_length": ["8"]},
        {"kind": ["63"], "rest": ["01"]},
        {"kind": ["4"], "sequence": ["3"], "topic": ["4"], "text": ["weather"]},
    ]
    frames = tshark(capture_of(tmp_path / "a", payloads), "malformed", *set().union(*expected))
    assert [
        {name: frame[name] for name in one} for frame, one in zip(frames, expected, strict=True)
    ] == expected
    assert [bool(frame["malformed"]) for frame in frames] == [False, False, False, True, False, False]


@needs_tshark
def test_noise_is_not_claimed_and_damage_raises_no_lua_error(tmp_path, tshark):
    random = Random(0)
    noise = [random.randbytes(random.randrange(200)) for _ in range(500)]
    noise += [bytes([0xC0 | random.randrange(64)]) + each for each in noise]
    assert not any(frame["kind"] for frame in tshark(capture_of(tmp_path / "a", noise), "kind"))

    real = [
        *(sent.payload for sent in broker_traffic()),
        *long_link_traffic(),
        *long_link_traffic(sealed=True),
    ]
    damaged = [bytearray(payload[: random.randrange(1, 300)]) for payload in real * 3]
    for payload in damaged:
        payload[random.randrange(len(payload))] = random.randrange(256)
    frames = tshark(capture_of(tmp_path / "b", map(bytes, noise + damaged), port=50003), "malformed")
    assert sum(bool(frame["malformed"]) for frame in frames) > 100


@needs_tshark
def test_the_manuals_filters_are_understood_and_its_command_finds_retransmissions(tmp_path):
    manual = (ROOT / "docs" / "reference" / "wireshark.md").read_text()
    (command,) = map(shlex.split, re.findall("^tshark .*", manual, re.MULTILINE))
    filters = re.findall(r"^\| `(pubsub\..*?)` \|", manual, re.MULTILINE)
    assert len(filters) > 10
    command[-1] += "".join(f" && (frame || ({each}))" for each in filters)
    command += ["-X", "lua_script:tools/wireshark/pubsub_udp.lua"]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=tshark_environment(tmp_path)
    )
    assert result.returncode == 0, result.stderr
    resent = {
        packet["frame"] for packet in packets_of(ROOT / "pcaps" / "lossy.pcap") if packet["retransmission"]
    }
    assert {int(line.split()[0]) for line in result.stdout.splitlines()} == resent != set()
