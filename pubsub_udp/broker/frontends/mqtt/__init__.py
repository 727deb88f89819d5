"""The front end for MQTT 3.1.1 and 5. Bytes go in and come out; the runtime has the sockets.

A `connection` cuts the bytes into packets. Its `session` gives each packet to one of three parts:
`publications` for what the client publishes, `subscriptions` for its topic filters, and `deliveries` for what
it is sent. They reach the broker's topics through a `backend`, and keep in `state` what outlasts the
connection.
"""
