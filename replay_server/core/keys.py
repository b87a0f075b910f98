"""Keys are computed from positions, so they take no room."""

import numpy as np

from replay_common.arrays import Array


class Keys:
    """key = (position + offset) * shards + shard, with a new offset for each start of the shard.

    A start may reuse positions, after a power cut or without a data directory. Its offset is fresh
    and random, so that it does not reuse their keys.
    """

    def __init__(self, shard: int, shards: int) -> None:
        self._shard, self._shards = shard, shards
        self.starts: list[tuple[int, int]] = []  # first position and offset, both rising

    def begin(self, tail: int, head: int, entropy: int) -> None:
        """Numbers the steps from `head` on. `entropy` is 52 random bits."""
        # The jump passes over any steps that a power cut took, and leaves room for many starts.
        offset = self.starts[-1][1] + 2**30 + entropy % 2**34 if self.starts else entropy
        earlier = [start for start in self.starts if start[0] < head]
        while len(earlier) > 1 and earlier[1][0] <= tail:
            del earlier[0]
        self.starts = [*earlier, (head, offset)]

    def of(self, positions: Array) -> Array:
        serials = positions + self.starts[-1][1]
        if len(self.starts) > 1:
            firsts, offsets = np.array(self.starts).T
            serials = positions + offsets[firsts.searchsorted(positions, "right") - 1]
        keys: Array = serials * self._shards + self._shard if self._shards > 1 else serials
        return keys

    def positions(self, keys: Array) -> Array:
        """The reverse. A key that this shard never gave gets a position that is not held."""
        serials = keys
        if self._shards > 1:
            serials = keys // self._shards
            serials[serials * self._shards + self._shard != keys] = -1
        if len(self.starts) == 1:
            return serials - self.starts[0][1]
        firsts, offsets = np.array(self.starts).T
        start = (firsts + offsets)[1:].searchsorted(serials, "right")
        positions = serials - offsets[start]
        ends = np.append(firsts[1:], np.iinfo(np.int64).max)
        return np.where(positions < ends[start], positions, -1)
