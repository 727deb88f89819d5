"""Packet layouts of both dialects, and their encoders and decoders. See docs/protocol.md."""
