"""Reliable publish/subscribe over UDP."""
