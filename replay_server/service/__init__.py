"""The gRPC service of one shard: one event loop, on which a waiting call holds no thread."""
