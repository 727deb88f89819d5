"""Which neighbours get a message: a tree over the brokers, the tables along it, and three models."""
