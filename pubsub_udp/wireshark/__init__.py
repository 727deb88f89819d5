"""Generates and installs the Wireshark dissector. See docs/reference/wireshark.md."""
