"""Shard processes: what each runs, and how they are started and watched."""
