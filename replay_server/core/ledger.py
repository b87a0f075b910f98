"""What every shard has inserted and drawn, for holding a ratio over the cluster."""

from collections.abc import Sequence


class Ledger:
    """Counts only rise, so news is merged by taking the larger, in any order.

    A lost shard's last counts stand. One that comes back empty hears its own and goes on from them.
    """

    def __init__(self, shards: int) -> None:
        self.inserted = [0] * shards
        self.sampled = [0] * shards

    def merge(self, inserted: Sequence[int], sampled: Sequence[int]) -> None:
        self.inserted = list(map(max, self.inserted, inserted))
        self.sampled = list(map(max, self.sampled, sampled))
