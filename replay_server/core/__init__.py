"""One shard's part of a table, in NumPy alone: no network, file, thread or clock."""
