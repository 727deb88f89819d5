"""One checker for each promise."""
