"""A routed network of brokers.

All brokers derive the same spanning tree from their links (`topology.py`), and spread subscriptions and
advertisements along it (`router.py`, `models/`). A batch waits at its *origin*, the broker of its publisher
(`outbox.py`), while it is passed along the tree (`forwarding.py`) and handed to each broker's subscribers
(`local_delivery.py`). Receipts come back the same way. With a store, what an absent broker misses waits in
the message log (`backlogs.py`). `cluster.py` joins all this to the core.
"""
