"""From an actor's calls to Insert requests."""
