"""Tables on disk: a journal of requests, and snapshots that keep it short."""
