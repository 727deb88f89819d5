"""Analyses a folder of captures while it grows, on Structured Streaming.

Spark decodes each micro-batch and extracts the first tables from it. The driver keeps every stage's tables in
SQLite, and runs the stages again for just the groups that have changed. So the figures are those of a batch
run over the same packets.
"""
