"""The parts of `replay-server top`: polling the shards, working out rates, and drawing them."""
