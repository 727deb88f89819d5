"""The message log. Start at `message_log.py`, which follows a durable message through these files."""
