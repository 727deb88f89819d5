"""This package is the client's protocol core. It does no I/O and reads no clock."""
