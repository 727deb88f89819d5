"""A broker's logs and durable subscriptions in SQLite."""
