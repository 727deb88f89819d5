"""Each routing model decides which neighbours get a message."""
