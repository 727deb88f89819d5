"""The runtime gives the protocol core its sockets, files and clock, and provides the client and the broker.

All of it is written against `EventLoop`. Only `trio/` imports trio, and only `asyncio/` imports asyncio.
"""
