"""A seeded virtual network that runs the real broker and client code on virtual time."""
