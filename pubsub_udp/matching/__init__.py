"""Decides which subscriptions want a message."""
