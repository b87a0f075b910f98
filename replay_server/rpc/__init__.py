"""The shard's gRPC server: its handlers and guards, and its gossip with the other shards."""
