"""The simulator runs the real broker and client code on a seeded virtual network, in virtual time."""
