"""The front end for MQTT 3.1.1 and 5. Bytes go in and come out; the runtime has the sockets.

A `connection` cuts the bytes into packets. Its `session` gives each packet to one of three parts:
`publications` for what the client publishes, `subscriptions` for its topic filters, and `deliveries` for what
it is sent. They reach the broker's topics through a `backend`, and keep in `state` what outlasts the
connection.

- One selector serves all TCP sockets, with TLS and WebSocket as layers that do no I/O (`runtime/mqtt/`).
- Bytes become packets, and a stalled connection is closed (`connection.py`, `wire/mqtt/`).
- A CONNECT is checked, waits for the connection before it, and loads its session's record (`admission.py`,
  `frontend.py`, `session.py`, `state.py`).
- Consecutive messages on a topic become a batch, and are acknowledged in order (`publications.py`).
- Each topic filter becomes a subscription, or joins a group (`subscriptions.py`).
- A batch becomes packets, and stays in its queue or log until they are acknowledged (`ready_queues.py`,
  `deliveries.py`, `outgoing.py`, `commits.py`).
- A will waits for its delay (`will.py`).
- The session calls its own broker's core (`local_backend.py`).
- In a ring it has a native client instead, on the broker's socket (`node/ring_backend.py`,
  `node/session_clients.py`).

Without a store, a session that is away has ordinary subscriptions without a sink (`offline_sessions.py`).
Durable ones would need a log, which every native message would then pay for.
"""
