"""This is `connect` on trio."""

from pubsub_udp.runtime.connect import Connector
from pubsub_udp.runtime.trio.client import Client
from pubsub_udp.runtime.trio.event_loop import TrioLoop

connect = Connector(TrioLoop, Client).connect
