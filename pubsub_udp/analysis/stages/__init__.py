"""Holds the stages, which are plain functions over numpy arrays. `pipeline.py` has their order."""
