"""`MqttServer` serves all MQTT sockets through one selector.

The event loop waits only for the selector's own file descriptor, so a connection costs no task. A turn is
`read_ready`, then the driver's `service`, which ends in `write_changed`. The driver runs that at least twice
a second, so the time-outs here need no timer.
"""

import errno
import logging
import selectors
import socket
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from selectors import EVENT_READ, SelectorKey
from typing import Final

from pubsub_udp.clock import monotonic
from pubsub_udp.errors import InvalidArgument
from pubsub_udp.runtime import linux
from pubsub_udp.runtime.mqtt.interfaces import Connection, FrontEnd
from pubsub_udp.runtime.mqtt.listener import Listener
from pubsub_udp.runtime.mqtt.stream import Stream
from pubsub_udp.transport.node import format_address

log = logging.getLogger("pubsub_udp")

LONGEST_TURN: Final = 0.01  # After this, the other sockets wait while UDP and the timers are served.
ACCEPTS_PER_TURN: Final = 64
ACCEPT_PAUSE: Final = 0.25
WARNING_INTERVAL: Final = 60.0
LINGER: Final = 2.0
MAX_LINGERING: Final = 1024
_OUT_OF_RESOURCES: Final = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class MqttServer:
    def __init__(self, listeners: Sequence[Listener], front_end: FrontEnd) -> None:
        self.wake: Callable[[], None] = lambda: None  # This asks the driver for another `service`.
        self._front_end = front_end
        self._listeners = listeners
        self._selector = selectors.DefaultSelector()
        if not hasattr(self._selector, "fileno"):
            raise InvalidArgument("MQTT listeners need epoll or kqueue, which this system does not have")
        self._descriptor: int = self._selector.fileno()
        self._streams: dict[Connection, Stream] = {}
        self._ready: deque[tuple[SelectorKey, int]] = deque()
        self._touched: dict[Stream, None] = {}
        self._lingering: OrderedDict[Stream, float] = OrderedDict()
        self._paused: dict[Listener, float] = {}
        self._next_warning_at = 0.0
        for listener in listeners:
            self._selector.register(listener.socket, EVENT_READ, listener)

    def fileno(self) -> int:
        """Return a file descriptor that is readable while `read_ready` has something to do."""
        return self._descriptor

    @property
    def is_closed(self) -> bool:
        return not self._streams

    def read_ready(self) -> None:
        """Accept and read. Sockets that a turn leaves over come first in the next, so that none starves."""
        ready, now = self._ready, monotonic()
        if not ready:
            ready.extend(self._selector.select(0))
        end = now + LONGEST_TURN
        while ready and now < end:
            key, events = ready.popleft()
            if isinstance(source := key.data, Listener):
                self._accept(source, now)
            elif source.events:
                if events & EVENT_READ:
                    source.read(now)
                self._touched[source] = None
            now = monotonic()

    def write_changed(self) -> None:
        """Send what the front end has made, and close what it has closed."""
        for connection in self._front_end.take_changed():
            if stream := self._streams.get(connection):
                self._touched[stream] = None
        if not (self._touched or self._lingering or self._paused):
            return
        touched, self._touched, now = self._touched, {}, monotonic()
        for stream in touched:
            self._update(stream, now)
        while self._lingering:
            stream, deadline = next(iter(self._lingering.items()))
            if now < deadline and len(self._lingering) <= MAX_LINGERING:
                break
            self._close(stream)
        for listener in [each for each, until in self._paused.items() if now >= until]:
            del self._paused[listener]
            self._selector.register(listener.socket, EVENT_READ, listener)

    def stop_accepting(self) -> None:
        for listener in self._listeners:
            if self._paused.pop(listener, None) is None:
                self._selector.unregister(listener.socket)
            listener.close()
        self._listeners = ()
        self._ready.clear()

    def close(self) -> None:
        self._selector.close()
        for stream in self._streams.values():
            stream.socket.close()
        for held in (self._streams, self._touched, self._lingering, self._paused):
            held.clear()

    def _accept(self, listener: Listener, now: float) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                sock, address = listener.socket.accept()
            except BlockingIOError:
                return
            except OSError as error:  # Any other error belongs to a client that has already left.
                if error.errno in _OUT_OF_RESOURCES:
                    self._pause(listener, error, now)
                    return
                continue
            sock.setblocking(False)
            linux.try_option(sock, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = self._front_end.accept(format_address(address), listener.link, now)
            stream = self._streams[connection] = Stream(sock, listener, connection)
            self._touched[stream] = None

    def _pause(self, listener: Listener, error: OSError, now: float) -> None:
        """Stop watching the listener for a moment, since it stays readable while a client waits."""
        self._selector.unregister(listener.socket)
        self._paused[listener] = now + ACCEPT_PAUSE
        if now >= self._next_warning_at:
            self._next_warning_at = now + WARNING_INTERVAL
            log.warning(
                "new MQTT clients must wait at %s, with %d connected: %s%s",
                listener.address,
                len(self._streams),
                error.strerror,
                "; raise the limit with `ulimit -n`, or LimitNOFILE" if error.errno == errno.EMFILE else "",
            )

    def _update(self, stream: Stream, now: float) -> None:
        events = stream.write(now)
        if stream.is_closing and stream not in self._lingering:
            self._lingering[stream] = now + LINGER
            if not stream.connection.is_closed:
                stream.connection.on_lost(now)
                self.wake()
        if stream.is_finished:
            self._close(stream)
        elif events != stream.events:
            self._watch(stream, events)

    def _watch(self, stream: Stream, events: int) -> None:
        if events and stream.events:
            self._selector.modify(stream.socket, events, stream)
        elif events:
            self._selector.register(stream.socket, events, stream)
        elif stream.events:
            self._selector.unregister(stream.socket)
        stream.events = events

    def _close(self, stream: Stream) -> None:
        self._watch(stream, 0)
        stream.socket.close()
        del self._streams[stream.connection], self._lingering[stream]
        stream.connection.on_lost(monotonic())
