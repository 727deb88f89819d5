"""Joins brokers into a routed network (`tree/`) or a hash ring (`ring/`), over `links/`."""
