"""A prioritized table's masses."""

import numpy as np

from replay_client.data.arrays import Array
from replay_client.data.spec import MIN_MASS, TableSpec
from replay_client.data.steps import LatePriorities
from replay_server.core.ring import Ring

_NOTHING = np.zeros(0, np.int64)


class Priorities:
    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec
        self.highest = 1.0
        # For each writer with a priority lag: the stamps of steps that await theirs, sorted, and
        # the steps' positions.
        self.awaited: dict[int, tuple[Array, Array]] = {}

    def note(self, priorities: Array) -> None:
        self.highest = float(np.maximum.reduce(priorities, initial=self.highest))

    def masses(self, priorities: Array) -> Array:
        """Notes the highest, too."""
        self.note(priorities)
        masses: Array = np.maximum((priorities + self._spec.epsilon) ** self._spec.alpha, MIN_MASS)
        return masses

    def of_masses(self, masses: Array) -> Array:
        """The reverse, as far as rounding and an alpha of 0 allow."""
        priorities: Array = masses ** (1 / (self._spec.alpha or 1)) - self._spec.epsilon
        return priorities.clip(0, self.highest)

    def first_masses(self, priorities: Array | None, count: int) -> Array:
        """A step without a priority gets the highest before it, however steps were batched."""
        if priorities is None:
            return np.broadcast_to(self.masses(np.array([self.highest])), count)
        highest = np.fmax(np.fmax.accumulate(priorities), self.highest)
        return self.masses(np.where(np.isnan(priorities), highest, priorities))

    def settle(
        self, writer: int, late: LatePriorities, new_stamps: Array, ring: Ring
    ) -> tuple[Array, Array]:
        """The positions and priorities of earlier steps. `new_stamps` are the ring's newest."""
        stamps, positions = self.awaited.pop(writer, (_NOTHING, _NOTHING))
        _, known, given = np.intersect1d(stamps, late.stamps, return_indices=True)
        settled = positions[known], late.priorities[given]
        stamps = np.concatenate([stamps, new_stamps])
        positions = np.concatenate([positions, np.arange(ring.head - len(new_stamps), ring.head)])
        stamps, kept, _ = np.intersect1d(stamps, late.awaited, return_indices=True)
        if len(kept):
            self.awaited[writer] = stamps, positions[kept]
        return settled
