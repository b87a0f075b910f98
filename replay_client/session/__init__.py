"""Finding the shards, staying connected to them, and waiting for them."""
