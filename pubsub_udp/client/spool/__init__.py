"""A spool keeps a publisher's messages on its own disk until the broker confirms them.

This package decides what is kept, sent and dropped, and reaches the disk only through `storage.py`.
`pubsub_udp.spool` has the database.

- `publish` writes a row (`publisher.py`, `inventory.py`, `spool/sqlite.py`).
- A full spool makes room (`size_limit.py`, `dropping.py`).
- A `SpooledTopic` reads its rows when the connection can send, oldest stream first (`topic.py`).
- A refused topic is parked, and a message that cannot be delivered is set aside (`publisher.py`,
  `set_aside.py`).
- Rows of earlier boots are dated, by the broker's clock where it is known (`clock.py`, `boots.py`).
- The broker keeps the streams' cursors (`broker/spooled_streams.py`).
"""
