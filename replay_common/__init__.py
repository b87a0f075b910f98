"""What clients and shards both mean by the data. Nothing here opens a connection."""
