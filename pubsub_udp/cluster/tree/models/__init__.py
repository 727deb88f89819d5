"""The routing models, each of which decides which neighbours get a message."""
