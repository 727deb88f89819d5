"""The broker's core, which holds the topics, sessions and subscriptions. Start reading at `core.py`."""
