"""From captured frames to a table of our packets, a column at a time."""
