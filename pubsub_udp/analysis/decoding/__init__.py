"""Decodes captured frames into a table of pubsub-udp packets, a column at a time."""
