"""What a shard measures, and how `top` and Prometheus get it."""
