"""Sets where a connection's counters start. The simulator raises both, to test years of running."""

FIRST_NUMBER = 1  # of a direction's datagrams
FIRST_SEQUENCE = 0  # of a channel's records
