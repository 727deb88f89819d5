"""This package holds the parts of `pubsub-udp bench`."""
