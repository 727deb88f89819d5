"""Provides reliable connections over datagrams, without touching a socket or a clock.

Datagrams and the time go in; datagrams and a deadline come out. A `Dialer` opens a `Connection` and a
`Listener` accepts many. A connection carries records on ordered channels, which are like QUIC's streams.
Unlike in QUIC, the unit that is numbered and acknowledged is called a datagram, and a packet is one of the
parts inside it.

`connection.py` joins the parts that fit a connection to its link:

- The handshake settles capabilities, repair and metering for the connection (`parameters.py`, `listener.py`,
  `handshake.py`).
- Each direction's loss and its bursts are measured (`loss_rate.py`).
- Repair is planned from that, and lost datagrams are worked out from symbols (`repair.py`,
  `repair_receiver.py`, `wire/repair.py`).
- ACKs are saved, and confirmations ride in them (`delayed_acks.py`, `confirmations.py`).
- Small records between brokers wait to share a datagram (`coalescing.py`).
- Send stamps give the time in queues (`queue_delay.py`).
- Heavy loss is told from congestion, and a long queue cuts the window (`loss_history.py`, `delivery_rate.py`,
  `congestion.py`).
- A dead peer is told from a lossy link (`liveness.py`, `heartbeats.py`).
- A NAT's time-out and the path's size are found, and retries back off (`nat.py`, `path_size.py`,
  `backoff.py`).
"""
