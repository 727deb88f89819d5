"""Packet captures: reading, splitting and writing them."""
