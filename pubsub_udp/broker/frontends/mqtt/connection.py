"""One MQTT connection: cuts its bytes into packets, collects its output, and closes it when it stalls.

Packets are parsed only while the session can take them. Otherwise they wait here and then in the socket,
which is how a slow disk, link or subscriber holds an MQTT publisher back.
"""

from collections.abc import Callable
from typing import Final, Protocol

from pubsub_udp.broker.frontends.mqtt.context import MqttContext
from pubsub_udp.errors import MalformedPacket
from pubsub_udp.transport.node import NEVER
from pubsub_udp.wire.header import MAX_RECORD
from pubsub_udp.wire.mqtt.connect import Connect, decode_connect, version_of
from pubsub_udp.wire.mqtt.packets import (
    FIRST_BYTE,
    V3,
    V5,
    PacketType,
    body_bounds,
    encode_connack,
    encode_disconnect,
)
from pubsub_udp.wire.mqtt.properties import Property, encode_property
from pubsub_udp.wire.mqtt.reasons import MqttError, Reason, malformed

CONNECT_TIME: Final = 10.0
STALL_TIME: Final = 60.0  # Half a packet may wait for so long for more bytes, and output for the socket.
LOST_TIME: Final = 30.0  # The packets of a client that is gone may wait for so long for the session.
KEEP_ALIVE_FACTOR: Final = 1.5
MAX_PACKET: Final = MAX_RECORD
MAX_CONTROL_PACKET: Final = 256 << 10  # This holds for all packets but PUBLISH.
PACKETS_PER_TURN: Final = 256
READ_AHEAD: Final = 64 << 10  # So much is read while packets wait, which shows when the client has gone.
OUTPUT_WINDOW: Final = 64 << 10  # No message is added to more output than this.
MAX_OUTPUT: Final = 2 * MAX_PACKET
LONGEST_REASON: Final = 400  # characters
REASON_OVERHEAD: Final = 16  # A packet with a reason string has at most so many other bytes.
_PUBLISH: Final = int(PacketType.PUBLISH)
_ONLY_FOR_DISCONNECT: Final = (
    Reason.SERVER_SHUTTING_DOWN,
    Reason.SESSION_TAKEN_OVER,
    Reason.ADMINISTRATIVE_ACTION,
    Reason.KEEP_ALIVE_TIMEOUT,
)


class PacketHandler(Protocol):
    @property
    def takes_packets(self) -> bool: ...

    def unavailable_reason(self, now: float) -> str | None:
        """Return why the client has not been accepted yet, if that is known."""

    def on_packet(self, first_byte: int, body: bytes, now: float) -> None: ...

    def after_packets(self, now: float) -> None:
        """Pass on what the packets of one read have brought."""

    def on_closed(self, reason: Reason | None, now: float) -> None:
        """Note that the connection has ended. Without a reason it was lost."""

    def wake(self) -> None:
        """Note that there is room for more output."""


class MqttConnection:
    def __init__(
        self,
        context: MqttContext,
        address: str,
        link: str,
        on_connect: Callable[["MqttConnection", Connect, float], None],
        on_changed: Callable[["MqttConnection"], None],
        now: float,
    ) -> None:
        self.address = address
        self.link = link
        self.client_id: str | None = None
        self.version = 0  # It is 0 until a CONNECT has named a protocol.
        self.handler: PacketHandler | None = None
        self.output = bytearray()
        self.wants_input = True
        self.is_closed = False
        self.is_lost = False  # The socket has ended, but packets that came before may still wait here.
        self.is_accepted = False
        self.has_input_since_connack = False
        self.max_packet: float = NEVER  # The client takes none that is larger.
        self.keep_alive = 0
        self.opened_at = self.last_heard = now
        self.asks_for_reasons: bool | None = None  # Most clients do not say.
        self._context = context
        self._on_connect = on_connect
        self._on_changed = on_changed
        self._input = bytearray()
        self._has_waiting_packets = False
        self._last_written = now
        context.scheduler.wake_at(self, now + CONNECT_TIME)

    # The runtime calls these.

    def receive(self, data: bytes, now: float) -> None:
        if self.is_closed or self.is_lost:
            return
        context, self.last_heard = self._context, now
        self.has_input_since_connack = self.is_accepted
        self._input += data
        context.input_bytes += len(data)
        self._parse(now)
        is_in_large_packet = len(self._input) > READ_AHEAD and not self._has_waiting_packets
        limits = context.core.context.limits
        if is_in_large_packet and (refusal := limits.refusal("total_reassembly_bytes", context.input_bytes)):
            self.close(Reason.QUOTA_EXCEEDED, refusal[1], now)
        if self._input:
            context.scheduler.wake_at(self, now + STALL_TIME)

    def on_sent(self, count: int, now: float) -> None:
        was_full, self._last_written = len(self.output) >= OUTPUT_WINDOW, now
        del self.output[:count]
        if not self.is_closed and not self.is_lost:
            self._context.output_bytes -= count
            if was_full and self.handler and len(self.output) < OUTPUT_WINDOW:
                self.handler.wake()

    def on_lost(self, now: float) -> None:
        if not self.is_closed and not self.is_lost:
            self.is_lost = True
            self._context.output_bytes -= len(self.output)
            self.output.clear()
            self.last_heard = now
            self._context.scheduler.wake_at(self, now + LOST_TIME)
            self._parse(now)

    def refuse(self, reason: str, now: float) -> None:
        """Close a connection whose TLS or WebSocket has failed."""
        self.close(Reason.PROTOCOL_ERROR, reason, now)

    # The session calls these.

    @property
    def has_room(self) -> bool:
        return len(self.output) < OUTPUT_WINDOW and not self.is_closed and not self.is_lost

    def send(self, packets: bytes, now: float) -> None:
        if self.is_closed or self.is_lost:
            return
        if not self.output:
            self._last_written = now
            self._context.scheduler.wake_at(self, now + STALL_TIME)
            self._on_changed(self)
        self.output += packets
        self._context.output_bytes += len(packets)

    def accept(self, is_present: bool, properties: bytes, now: float) -> None:
        self.send(encode_connack(self.version, is_present, Reason.SUCCESS, properties), now)
        self.is_accepted, self.last_heard = True, now
        self._context.scheduler.wake(self)

    def resume(self) -> None:
        """Go on with the packets that have waited for the session."""
        if self._has_waiting_packets:
            self._context.scheduler.wake(self)

    def reason_string(self, text: str, is_final: bool = False, other_bytes: int = 0) -> bytes:
        """Return the property that explains a refusal, or nothing if the client cannot take it."""
        encoded = encode_property(Property.REASON_STRING, text[:LONGEST_REASON])
        fits = len(encoded) + other_bytes + REASON_OVERHEAD <= self.max_packet
        return encoded if text and fits and (is_final or self.asks_for_reasons is not False) else b""

    def log(self, reason: str, text: str) -> None:
        self._context.core.context.refusals.log_mqtt(self.address, self.client_id, reason, text)

    def close(self, reason: Reason, text: str, now: float) -> None:
        """Close the connection, and tell the reason to the log and, as far as MQTT can, to the client."""
        if self.is_closed:
            return
        if self.version and not self.is_accepted:
            refusal = Reason.SERVER_UNAVAILABLE if reason in _ONLY_FOR_DISCONNECT else reason
            # MQTT 3.1.1 answers a faulty CONNECT only by closing.
            if self.version == V5 or reason not in (Reason.MALFORMED_PACKET, Reason.PROTOCOL_ERROR):
                self.send(encode_connack(self.version, False, refusal, self.reason_string(text, True)), now)
        elif self.version == V5:
            self.send(encode_disconnect(reason, self.reason_string(text, True)), now)
        if reason != Reason.SERVER_SHUTTING_DOWN:
            self.log(reason.words, f"was closed: {text}")
        self.end(reason, now)

    def end(self, reason: Reason | None, now: float) -> None:
        """Close the connection without a word, since the client has said goodbye or is gone."""
        context, self.is_closed = self._context, True
        context.closed["lost" if reason is None else reason.words if reason else "goodbye"] += 1
        context.input_bytes -= len(self._input)
        context.output_bytes -= len(self.output)
        self._input = bytearray()
        context.scheduler.cancel_timer(self)
        self._on_changed(self)
        if handler := self.handler:
            self.handler = None
            handler.on_closed(reason, now)

    def poll(self, now: float) -> None:
        if self._has_waiting_packets and not self.is_closed:
            unparsed = len(self._input)
            self._parse(now)
            # The client is not to blame for the time in which nothing was read.
            if not self.is_lost or len(self._input) < unparsed:
                self.last_heard = now
        elif self.is_lost and not self.is_closed:
            self._parse(now)
        if self.is_closed:
            return
        time, reason, text = self._next_time_out()
        if now >= time:
            cause = self.handler.unavailable_reason(now) if self.handler and not self.is_accepted else None
            self.close(reason, f"{text}: {cause}" if cause else text, now)
        else:
            self._context.scheduler.wake_at(self, time)

    def _next_time_out(self) -> tuple[float, Reason, str]:
        if not self.is_accepted:
            due = self.opened_at + CONNECT_TIME
            if self.handler:
                return due, Reason.SERVER_UNAVAILABLE, "its session cannot be opened at present"
            return due, Reason.KEEP_ALIVE_TIMEOUT, f"it has sent no CONNECT within {CONNECT_TIME:g} s"
        stall = Reason.KEEP_ALIVE_TIMEOUT
        if self.is_lost:
            return self.last_heard + LOST_TIME, stall, "it has gone, and its last packets could not be taken"
        silence = self.keep_alive * KEEP_ALIVE_FACTOR or NEVER
        time_outs = [(self.last_heard + silence, stall, f"it was silent for {silence:g} s")]
        if self._input:
            time_outs.append((self.last_heard + STALL_TIME, stall, "it has stalled inside a packet"))
        if self.output:
            time_outs.append((self._last_written + STALL_TIME, stall, "it has stopped reading"))
        return min(time_outs)

    def _parse(self, now: float) -> None:
        try:
            try:
                self._handle_packets(now)
            finally:
                if self.handler:
                    self.handler.after_packets(now)
        except MalformedPacket as error:
            self.close(
                error.reason if isinstance(error, MqttError) else Reason.MALFORMED_PACKET, str(error), now
            )
        if len(self.output) > MAX_OUTPUT:
            self.close(Reason.QUOTA_EXCEEDED, "it does not read the answers to its packets", now)
        # A CONNECT is carried out even for a client that is gone, so that its will takes the earlier one's
        # place.
        is_opening = self.handler is not None and not self.is_accepted
        if self.is_lost and not (self.is_closed or self._has_waiting_packets or is_opening):
            self.end(None, now)
        wants_input = not self._has_waiting_packets or len(self._input) < READ_AHEAD
        if wants_input != self.wants_input:
            self.wants_input = wants_input
            self._on_changed(self)

    def _handle_packets(self, now: float) -> None:
        data, start, budget, self._has_waiting_packets = self._input, 0, PACKETS_PER_TURN, False
        while start < len(data) and not self.is_closed:
            handler, first_byte = self.handler, data[start]
            if handler is None and first_byte != FIRST_BYTE[PacketType.CONNECT]:
                raise malformed("its first bytes are not an MQTT CONNECT; is it set to TLS or WebSocket?")
            if (bounds := body_bounds(data, start)) is None:
                break
            begin, end = bounds
            if end - start > MAX_CONTROL_PACKET:
                _check_size(first_byte, end - start)
            if end > len(data):
                break
            if budget <= 0 or (handler and not handler.takes_packets):
                self._has_waiting_packets = True
                if budget <= 0:
                    self.resume()
                break
            start, budget = end, budget - 1 - ((end - begin) >> 6)
            if handler:
                handler.on_packet(first_byte, bytes(data[begin:end]), now)
            else:
                self._open(bytes(data[begin:end]), now)
        if not self.is_closed:
            del data[:start]
            self._context.input_bytes -= start

    def _open(self, body: bytes, now: float) -> None:
        self.version = V3  # A client of any other version is told so in this form.
        self.version = version_of(body)
        connect = decode_connect(body)
        self.client_id, self.keep_alive = connect.client_id[:LONGEST_REASON] or None, connect.keep_alive
        self.max_packet = connect.properties.get(Property.MAXIMUM_PACKET_SIZE, NEVER)
        if Property.REQUEST_PROBLEM_INFORMATION in connect.properties:
            self.asks_for_reasons = bool(connect.properties[Property.REQUEST_PROBLEM_INFORMATION])
        self._on_connect(self, connect, now)


def _check_size(first_byte: int, size: int) -> None:
    limit = MAX_PACKET if first_byte >> 4 == _PUBLISH else MAX_CONTROL_PACKET
    if size > limit:
        raise MqttError(Reason.PACKET_TOO_LARGE, f"a packet has {size:,} bytes; the limit is {limit:,}")
