"""Groups share a subscription among members, who acknowledge each message.

A group has one ordinary subscription, its *source*. Its dispatcher is that subscription's sink, and passes
each message to one member at a time, until a member acknowledges it. Manual acknowledgement without a group
is a group of one, which is called *private*.
"""
