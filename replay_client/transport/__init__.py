"""How requests reach a shard. The rest of the client knows only `Connection`."""
