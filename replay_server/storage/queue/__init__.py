"""What a queue keeps on disk."""
