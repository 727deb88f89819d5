"""Holds the I/O that every event loop shares: sockets, addresses, captures and configuration files.

Only the modules in `trio/` import trio.
"""
