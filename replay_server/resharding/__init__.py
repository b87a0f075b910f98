"""Copies a stopped cluster's files to another number of shards. `copy.py` is the way in."""
