"""Generates and installs the Wireshark dissector. See docs/wireshark.md."""
