"""The Wireshark dissector: its generator, and its installation. See docs/wireshark.md."""
