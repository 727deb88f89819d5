"""The front end for the windowed dialect, which our own clients speak."""
