"""The message log. Start at `message_log.py`, which follows a durable message through these files.

A store and a ring share this log. A ring without stores has a storage backend in memory.

- Space on the disk is reserved for a batch, in a ring at every replica (`disk_space.py`, `store/space.py`,
  `cluster/ring/capacity.py`).
- The batch is appended, and each subscription that wants it gets a committed offset (`writer.py`,
  `offset_table.py`).
- Changes gather into a job, which a thread commits (`storage.py`, `runtime/storage.py`, `store/sqlite.py`).
- A returning or durable subscription is read from its committed offset (`offsets.py`, `readers.py`).
- The client commits how far it has consumed, and the log is trimmed (`client/consumer.py`, `retention.py`).
- Retention counts ages on the store's own clock, and cuts the largest logs to one size (`store/clock.py`,
  `sizes.py`).
- At a start or a failover a log is opened, and its topic and history are restored (`recovery.py`).
- Opening the store upgrades it, and notices lost commits (`store/database.py`, `store/migration.py`,
  `store/commits.py`).
- Each row that is read is checked, and a damaged database is rebuilt (`store/rows.py`, `store/salvage.py`,
  `store/rebuild.py`).

A topic is *inactive* when all its changes are kept and no subscription is reading it. Its `TopicLog` is then
packed into bytes, as a ring's replicas are, and it has no `OpenLog` (`open_logs.py`). In both tables, `get`
and indexing unpack a topic, while `peek` may return a copy, which is for reading only. `retention.py` packs a
topic again, so other code must not keep a `TopicLog` or an `OpenLog` for later, unless a reader or the
opening of the log keeps the topic active.
"""
