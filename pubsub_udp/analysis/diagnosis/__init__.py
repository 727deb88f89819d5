"""Finds the cause of each incident in a capture, and whose it is.

Each client is examined alone, across all its connections, which gives symptoms. `verdicts.py` then compares
the clients, since only that tells a client's trouble from its broker's.
"""
