"""Runs the protocol core on trio: sockets, timers, and the public client and broker."""
