"""The parts of `pubsub-udp bench`."""
