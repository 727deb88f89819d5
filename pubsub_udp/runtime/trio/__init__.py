"""Run the protocol core on trio, and provides the public client and broker."""
