"""Each front end turns one protocol into calls of the broker's core."""
