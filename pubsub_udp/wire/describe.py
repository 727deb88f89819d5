"""Summarises a packet in a few words, for the packet log."""

from collections import Counter
from typing import Any, Final

from pubsub_udp.errors import MalformedPacket
from pubsub_udp.wire import control, copies, peering, ring
from pubsub_udp.wire.abridged import BINDS, read_abridged_head
from pubsub_udp.wire.ack import ack_in
from pubsub_udp.wire.batch import decode_batch_head
from pubsub_udp.wire.classic import ClassicPacket
from pubsub_udp.wire.handshake import CTS, RTS, Verdict
from pubsub_udp.wire.header import ABRIDGED, REDUNDANT, RETRANSMISSION, SEQUENCED, Kind
from pubsub_udp.wire.packet import IS_COMPACT, Packet
from pubsub_udp.wire.reasons import code_name
from pubsub_udp.wire.repair import decode_repair

_EXCERPT: Final = 60
_RING_CODECS: Final = ring.CODECS | copies.CODECS
_KINDS: Final = {kind.value: kind.name for kind in Kind}
_VERDICTS: Final = {verdict.value: verdict.name.lower() for verdict in Verdict}
_STEPS: Final = {step.value: step.name.lower() for step in ring.BallotStep}


def describe_classic(packet: ClassicPacket) -> str:
    text = _excerpt(packet.text.decode(errors="replace"))
    return f"{_KINDS[packet.kind]} seq {packet.sequence} topic {packet.topic} {text}"


def describe_packet(packet: Packet) -> str:
    words = [_KINDS.get(packet.kind, f"type {packet.kind}")]
    if packet.flags & SEQUENCED:
        words.append(f"seq {packet.sequence}")
    if packet.topic and packet.kind not in (Kind.ACK, Kind.NAK):
        words.append(f"topic {packet.topic}")
    if len(packet.body) < packet.total:
        words.append(f"bytes {packet.offset}-{packet.offset + len(packet.body) - 1} of {packet.total}")
    elif gist := _gist(packet):
        words.append(gist)
    if packet.flags & RETRANSMISSION:
        words.append("(again)")
    if packet.flags & IS_COMPACT and packet.flags & REDUNDANT:
        words.append("(repair)")
    return " ".join(words)


def _abridged_gist(body: bytes) -> str:
    try:
        options, binding, _, index, _, end = read_abridged_head(body)
        name = body[end + 1 : end + 1 + body[end]].decode(errors="replace") if options & BINDS else None
    except IndexError:
        raise MalformedPacket("an abridged batch ends inside its head") from None
    return f"message {index} of " + ("" if name is None else f"{name!r}, ") + f"binding {binding}"


def _gist(packet: Packet) -> str:
    kind, body = packet.kind, packet.body
    if kind in (Kind.ACK, Kind.NAK):
        ack = ack_in(packet)
        missing = [f"{ack.largest - ack.received} missing so far"] if ack.largest > ack.received else []
        confirmed = [f"confirms topic {topic} up to message {index}" for topic, index in ack.confirmations]
        return ", ".join([f"up to #{ack.largest}", *missing, *confirmed])
    if packet.flags & ABRIDGED:
        return _abridged_gist(body)
    if kind == Kind.REPAIR:
        return f"for {len(decode_repair(0, body)[0])} datagram(s)"
    if kind == Kind.PUBLICATION:
        head = decode_batch_head(body)
        indices = f"message {head.first}" if head.messages == 1 else f"messages {head.first}-{head.last}"
        return f"{indices} of {head.publisher!r}"
    if kind == Kind.MESSAGE:
        outcome = control.OUTCOME.decode(body)
        subject = "request" if packet.flags & SEQUENCED else "up to message"
        return f"{subject} {outcome.request}: {code_name(outcome.code)}"
    if kind == Kind.CREATION and packet.topic:
        return f"is {control.CREATION.decode(body).name!r}"
    if kind in control.REQUEST_CODECS:
        return _request_gist(control.REQUEST_CODECS[kind].decode(body))
    if kind in peering.CODECS:
        values = peering.CODECS[kind].decode(body)._asdict()
        texts = [_excerpt(value) for value in values.values() if isinstance(value, str) and value]
        return " ".join(texts + ["withdrawn"] * (values.get("present") is False))
    if kind in _RING_CODECS:
        return _ring_gist(_RING_CODECS[kind].decode(body))
    if kind == Kind.COPY:
        copy = copies.COPY.decode(body)
        count = decode_batch_head(copy.batch).messages
        return f"epoch {copy.epoch}: {count} message(s) of {copy.topic!r} from offset {copy.start}"
    if kind in (Kind.PROBE, Kind.HELD):
        return "epoch {}: up to version {}".format(*copies.PROBE.decode(body))
    if kind == Kind.GAP:
        gap = control.GAP.decode(body)
        return f"{gap.missed} message(s)" + (f" of {gap.publisher!r}" if gap.publisher else "")
    if kind == Kind.RTS:
        return repr(RTS.decode(body).name)
    if kind == Kind.CTS:
        return _VERDICTS.get(CTS.decode(body).verdict, "")
    return code_name(control.CLOSE.decode(body).code) if kind == Kind.CLOSE else ""


def _ring_gist(value: Any) -> str:
    match value:
        case ring.Capacity():
            return f"{value.used:,} bytes used" + (
                f", room for {max(0, value.room):,}" if value.reserve else ""
            )
        case ring.View():
            subject = _excerpt(", ".join(member.name for member in value.members))
        case ring.MemberStatus():
            subject = repr(value.member.name) + " leaving" * value.leaving + " restored" * value.restored
        case ring.Ballot():
            subject = f"{_STEPS.get(value.step, f'step {value.step}')}, round {value.round}"
        case copies.ReplicaReport():
            subject = f"{len(value.holdings)} topic(s), {len(value.enrolments)} subscription(s)"
        case copies.Fetch():
            subject = repr(value.holding.topic)
        case copies.State():
            subject = f"{value.topic!r} up to offset {value.end}"
        case copies.Amendment() if not value.head.log:
            subject = f"{value.topic!r} deleted"
        case copies.Amendment():
            subject = f"{value.topic!r} starts at offset {value.head.start}, {len(value.places)} place(s)"
        case _:
            return ""
    return f"epoch {value.epoch}: {subject}"


def _request_gist(request: control.Request) -> str:
    match request:
        case control.Subscribe():
            subject = _excerpt(", ".join(request.patterns)) + (
                f" where {request.where}" if request.where else ""
            )
            subject += f" durable {request.durable!r}" if request.durable else ""
        case control.Join():
            return _request_gist(request.subscribe) + (f" group {request.group!r}" if request.group else "")
        case control.Settlement():
            counts = Counter[int]()
            for each in request.ranges:
                counts[each.state] += each.messages
            states = [
                f"{counts[state]} {state.name.lower()}" for state in control.MessageState if counts[state]
            ]
            subject = ", ".join(
                [f"subscription {request.subscription}", *states, f"wants {request.prefetch}"]
            )
        case control.Unsubscribe():
            subject = f"subscription {request.subscription}"
        case control.Advertise() | control.Will():
            subject = repr(request.topic)
        case control.Consumed():
            subject = f"{request.durable!r}" + "".join(
                f", {mark.topic!r} up to offset {mark.offset}" for mark in request.marks[:3]
            )
        case _:
            subject = repr(request.name)
    return f"request {request.request}: {subject}"


def _excerpt(text: str) -> str:
    return repr(text[:_EXCERPT] + "..." * (len(text) > _EXCERPT))
