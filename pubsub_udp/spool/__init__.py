"""This package keeps a publisher's spool in SQLite. `pubsub_udp.client.spool` decides what goes into it."""
