"""This package reads, splits and writes packet captures."""
