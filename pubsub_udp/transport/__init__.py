"""Provides reliable connections over datagrams, without touching a socket or a clock.

Datagrams and the time go in; datagrams and a deadline come out. A `Dialer` opens a `Connection` and a
`Listener` accepts many. A connection carries records on ordered channels, which are like QUIC's streams.
Unlike in QUIC, the unit that is numbered and acknowledged is called a datagram, and a packet is one of the
parts inside it.
"""
