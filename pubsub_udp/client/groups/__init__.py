"""The client's side of groups and manual acknowledgement."""
