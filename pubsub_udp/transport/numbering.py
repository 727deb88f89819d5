"""Where a connection's counters start. The simulator moves both, to try what years of running would."""

FIRST_NUMBER = 1  # of a direction's datagrams
FIRST_SEQUENCE = 0  # of a channel's records
