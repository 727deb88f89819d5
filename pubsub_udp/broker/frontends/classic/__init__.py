"""The front end for the classic dialect, which the original Java clients speak."""
