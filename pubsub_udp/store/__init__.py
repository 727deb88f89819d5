"""This package stores a broker's logs and durable subscriptions in SQLite. Start reading at `sqlite.py`."""
