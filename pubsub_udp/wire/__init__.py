"""Defines the packet layouts of both dialects, with their encoders and decoders. See docs/protocol/."""
