"""Opens, accepts and keeps the connections between brokers."""
