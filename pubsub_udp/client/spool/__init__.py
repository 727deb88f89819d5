"""A spool keeps a publisher's messages on its own disk until the broker confirms them.

This package decides what is kept, sent and dropped, and reaches the disk only through `storage.py`.
`pubsub_udp.spool` has the database.
"""
