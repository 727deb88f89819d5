"""The hash ring: who owns and who copies a topic, who is a member, and when a topic may change hands."""
