"""The computation, as plain functions over numpy arrays. `pipeline.py` has their order."""
