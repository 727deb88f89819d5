"""Groups share a subscription among members, who acknowledge each message.

A group has one ordinary subscription, its *source*. Its dispatcher is that subscription's sink, and passes
each message to one member at a time, until a member acknowledges it. Manual acknowledgement without a group
is a group of one, which is called *private*.

- A client joins, and the group's subscription is made if it is the first (`broker/join_request.py`,
  `broker/membership.py`).
- A batch is taken from that subscription's queue when a member has room (`source.py`, `pending.py`).
- Its messages go to members, and come back if they are not acknowledged (`dispatcher.py`, `member.py`).
- The client reports what is taken and acknowledged, and how many it wants (`client/groups/consumer.py`,
  `prefetch.py`).
- The offset before the oldest unacknowledged message is committed (`table.py`).
- Members at other brokers of a routed network poll the group's home (`cluster/tree/group_relays.py`,
  `group_homes.py`).
"""
