"""A routed network of brokers.

All brokers derive the same spanning tree from their links (`topology.py`), and spread subscriptions and
advertisements along it (`router.py`, `models/`). A batch waits at its *origin*, the broker of its publisher
(`outbox.py`), while it is passed along the tree (`forwarding.py`) and handed to each broker's subscribers
(`local_delivery.py`). Receipts come back the same way. With a store, what an absent broker misses waits in
the message log (`backlogs.py`). `cluster.py` joins all this to the core.

- A link is dialed or accepted, on the broker's one socket (`cluster/links/manager.py`).
- Lists of links are flooded, and each broker derives the same tree (`topology.py`).
- Subscriptions, advertisements and routes spread over the tree (`router.py`, `models/`, `directory.py`).
- Brokers exchange acknowledgements to detect that routing has converged (`convergence.py`).
- The publisher's broker holds a batch until all who want it have it (`outbox.py`).
- Each broker asks the routing model for the next hops, and answers with a receipt (`forwarding.py`,
  `neighbour.py`).
- It hands the batch to its own subscribers, once (`local_delivery.py`).
- A broker that comes into reach gets what was confirmed without it, or gaps (`catch_up.py`).
- A new subscription's history or retained messages are gathered, and the latter again from a broker that was
  out of reach (`history_queries.py`, `retained_catch_up.py`).
- Subscribers get a gap for a broker that is gone, unless it is proved to have left nothing behind
  (`incarnations.py`).
- A broker with a store has one identity in all its runs (`identities.py`).
- An absent peer has committed offsets in the logs (`backlogs.py`, `unconfirmed_offsets.py`,
  `broker/log/peer_offsets.py`).
- When it returns it says what it wants, and is sent that (`backlog_queries.py`, `backlog_sender.py`).
- Its absence, or this broker's own restart, is a gap only where nobody kept the messages (`absent_stores.py`,
  `downtime.py`).

When the tree changes, brokers drop what is under way, and only the origin sends it again. So a stream can
repeat, which `local_delivery.py` undoes, but it never overtakes itself.
"""
