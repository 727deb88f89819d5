"""What outlives a broker: a log for each topic, and each subscription's place in it. It is kept by a store,
by the other members of a ring, or by both."""
