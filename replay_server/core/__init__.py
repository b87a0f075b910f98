"""One shard's part of a table, and its parts. It has no network, file, thread or clock."""
