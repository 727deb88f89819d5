"""Wireshark's Expert Information lists resends, repairs, holes, gaps and refusals."""

import subprocess
from pathlib import Path

import pytest

from pubsub_udp.wire import control, peering
from pubsub_udp.wire.ack import Ack, encode_ack
from pubsub_udp.wire.control import Code
from pubsub_udp.wire.datagram import decode_datagram, encode_plain, encode_record
from pubsub_udp.wire.handshake import CTS, Cts, Verdict
from pubsub_udp.wire.header import REDUNDANT, RETRANSMISSION, Kind
from pubsub_udp.wire.sealing import seal
from tests.analysis.simulated import Scrambler
from tests.ecosystem.compact_traffic import long_link_traffic
from tests.ecosystem.dissecting import capture_of, needs_tshark, record, tshark_environment
from tests.wire import compact_samples as compact
from tests.wire.sealing_samples import BATCH

pytestmark = needs_tshark

ITEMS = ("resend", "repair", "hole", "gap", "refusal")
GAP = control.GAP.encode(control.GapNotice(1, stream=9, first=3, last=4, missed=2, publisher="probe"))
ACK = encode_ack(Ack(1, 0, 0, 1, [(1, 2)]))


def outcome(code):
    return control.OUTCOME.encode(control.Outcome(1, code))


def cts(verdict, code=Code.OK):
    return encode_plain(Kind.CTS, 0, 7, 1, 0, CTS.encode(Cts(verdict, code)))


def receipt(code):
    return record(
        Kind.RECEIPT,
        peering.RECEIPT.encode([peering.ChannelReceipt(1, 1, 0), peering.ChannelReceipt(2, 1, code)]),
    )


IN_THE_HEAD = [
    (encode_record(Kind.PUBLICATION, 1, 1, 7, 2, RETRANSMISSION, 0, BATCH), ["resend"]),
    (compact.datagram(compact.record(Kind.PUBLICATION, BATCH, flags=RETRANSMISSION)), ["resend"]),
    (compact.datagram(compact.record(Kind.PUBLICATION, BATCH, 3, flags=REDUNDANT)), ["repair"]),
    (compact.datagram(compact.notice(Kind.REPAIR, b"\x01symbol")), ["repair"]),
    (encode_plain(Kind.NAK, 0, 7, 2, 0, ACK), ["hole"]),
    (compact.datagram(compact.notice(Kind.NAK, bytes([3, 1, 0, 0, 1, 1, 1]), low=3)), ["hole"]),
    (record(Kind.GAP, GAP), ["gap"]),
    (compact.datagram(compact.record(Kind.GAP, GAP)), ["gap"]),
    (encode_record(Kind.GAP, 1, 1, 7, 2, RETRANSMISSION, 0, GAP), ["resend", "gap"]),
    (encode_plain(Kind.ACK, 0, 7, 2, 0, ACK), []),
    (record(Kind.PUBLICATION, BATCH), []),
]
IN_THE_BODY = [
    (record(Kind.MESSAGE, outcome(Code.DENIED)), ["refusal"]),
    (encode_plain(Kind.MESSAGE, 1, 7, 2, 0, outcome(Code.NO_SUCH_TOPIC)), ["refusal"]),
    (compact.datagram(compact.notice(Kind.MESSAGE, outcome(Code.LIMIT), topic=1)), ["refusal"]),
    (receipt(Code.LIMIT), ["refusal"]),
    (receipt(Code.OK), []),
    *((record(Kind.MESSAGE, outcome(code)), []) for code in (Code.OK, Code.ALREADY_EXISTS, Code.FAILED)),
]
HANDSHAKES = [
    (cts(Verdict.REFUSE, Code.WRONG_KEY), ["refusal"]),
    (cts(Verdict.REFUSE), ["refusal"]),  # with keys, the code is in the Noise message
    (cts(Verdict.RETRY), []),
    (cts(Verdict.ACCEPT), []),
]


def items_of(tshark, path):
    frames = tshark(path, "malformed", *(f"expert.{item}" for item in ITEMS))
    assert not any(frame["malformed"] for frame in frames)
    return [[item for item in ITEMS for _ in frame[f"expert.{item}"]] for frame in frames]


def test_each_event_has_its_item_in_both_forms(tmp_path, tshark):
    payloads, expected = zip(*IN_THE_HEAD, *IN_THE_BODY, *HANDSHAKES, strict=True)
    assert items_of(tshark, capture_of(tmp_path / "a", payloads, port=50003)) == list(expected)


def test_sealing_hides_only_the_items_that_need_a_code(tmp_path, tshark):
    payloads = [seal(payload, Scrambler()) for payload, _ in IN_THE_HEAD + IN_THE_BODY]
    expected = [items for _, items in IN_THE_HEAD] + [[] for _ in IN_THE_BODY]
    assert items_of(tshark, capture_of(tmp_path / "a", payloads, port=50003)) == expected


def test_real_traffic_has_an_item_for_each_packet_that_our_decoder_finds(tmp_path, tshark):
    def expected(payload):
        datagram = decode_datagram(payload)
        kinds = [packet.kind for packet in datagram.packets]
        resends = sum(bool(packet.flags & RETRANSMISSION) for packet in datagram.packets)
        copies = sum(bool(datagram.compact and packet.flags & REDUNDANT) for packet in datagram.packets)
        repairs = copies + kinds.count(Kind.REPAIR)
        return ["resend"] * resends + ["repair"] * repairs + ["hole"] * kinds.count(Kind.NAK)

    found = items_of(tshark, capture_of(tmp_path / "a", long_link_traffic()))
    assert found == [expected(payload) for payload in long_link_traffic()]
    assert {item for items in found for item in items} >= {"repair", "hole"}


@pytest.mark.parametrize(
    ("severity", "shown", "hidden"),
    [
        ("warn", ["Gap: ", "Refused: DENIED", "Connection refused: WRONG_KEY"], ["Resend", "fresh hole"]),
        ("note", ["Resend", "fresh hole"], ["Repair symbol", "Redundant copy"]),
        ("chat", ["Repair symbol", "Redundant copy"], []),
    ],
)
def test_the_summary_ranks_the_items_by_severity(tmp_path, severity, shown, hidden):
    payloads = [payload for payload, _ in IN_THE_HEAD + IN_THE_BODY + HANDSHAKES]
    script = Path(__file__).parents[2] / "tools" / "wireshark" / "pubsub_udp.lua"
    path = capture_of(tmp_path / "a", payloads, port=50003)
    command = ["tshark", "-X", f"lua_script:{script}", "-r", path, "-qz", f"expert,{severity}"]
    summary = subprocess.check_output(command, text=True, env=tshark_environment(tmp_path))
    assert [text for text in shown + hidden if text in summary] == shown
