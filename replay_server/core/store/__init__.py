"""Stores: where a table's steps are kept."""
