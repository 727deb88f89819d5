"""Each promise has one checker."""
