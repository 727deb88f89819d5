"""Reads a folder of growing and rotating captures as a Spark stream."""
