"""The broker's core, which holds the topics, sessions and subscriptions. Start reading at `core.py`.

The broker has one thread, so work that grows with the number of topics runs a slice at a time
(`background.py`). Each request is checked against its key and the limits (`permissions.py`, `limits.py`).
"""
