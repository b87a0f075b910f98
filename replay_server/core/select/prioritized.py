"""A step's mass is (priority + epsilon) ** alpha."""

from collections.abc import Iterable

import numpy as np

from replay_common.arrays import Array
from replay_common.priorities import MIN_MASS
from replay_common.settings import TableSpec
from replay_common.steps import LatePriorities, Steps
from replay_server.core.records import NUMBER, Buffers, Code, Encoded, Loaders, Relocate
from replay_server.core.select.selector import Selector, WholeUrn
from replay_server.core.select.sum_tree import SumTree
from replay_server.core.select.uniform import Uniform
from replay_server.core.store.ring import Move, Ring

_NOTHING = np.zeros(0, np.int64)
_LEAST_ALPHA = 1e-12  # a lower one counts as 0: no two masses would differ by a billionth


class Prioritized(Selector):
    slot_bytes = 8
    settings = ("alpha", "epsilon")

    def __init__(self, spec: TableSpec, ring: Ring) -> None:
        super().__init__(spec, ring)
        self.masses = ring.column(np.float64)  # 0 in an empty slot
        # With an alpha of 0 all masses would be 1, and a later alpha would find no priorities.
        self._exponent = spec.alpha if spec.alpha >= _LEAST_ALPHA else 1

    def urn(self, drawable: Array | None) -> WholeUrn:
        if self._spec.alpha < _LEAST_ALPHA:
            return Uniform(self._spec, self._ring).urn(drawable)
        return SumTree(drawable, self.masses)

    def note(self, priorities: Array) -> None:
        self.highest = float(np.fmax.reduce(priorities, initial=self.highest))

    def added(self, slots: Array, priorities: Array | None) -> None:
        """A step without a priority gets the highest before it, however steps were batched."""
        if priorities is None:
            self.masses[slots] = self._masses_of(np.array([self.highest]))
        else:
            highest = np.fmax(np.fmax.accumulate(priorities), self.highest)
            self.update(slots, np.where(np.isnan(priorities), highest, priorities))

    def evicted(self, slots: Array) -> None:
        self.masses[slots] = 0

    def update(self, slots: Array, priorities: Array) -> Array:
        self.note(priorities)
        self.masses[slots] = self._masses_of(priorities)  # of repeated slots, the last wins
        return slots

    def match_late(
        self, sender: int, late: LatePriorities, steps: Steps | None
    ) -> tuple[Array, Array]:
        stamps, positions = self.awaited.pop(sender, (_NOTHING, _NOTHING))
        _, known, given = np.intersect1d(stamps, late.stamps, return_indices=True)
        matched = positions[known], late.priorities[given]
        if steps is not None and steps.stamps is not None:
            stamps = np.concatenate([stamps, np.sort(steps.stamps)])
            positions = np.concatenate([positions, self._ring.head + np.arange(-steps.count, 0)])
        stamps, kept, _ = np.intersect1d(stamps, late.awaited, return_indices=True)
        if len(kept):
            self.awaited[sender] = stamps, positions[kept]
        return matched

    def priorities(self, slots: Array) -> Array:
        """Worked back from masses, which rounds. Most were float32 or 0, and come out exact."""
        masses = self.masses[slots]
        priorities: Array = masses ** (1 / self._exponent) - self._spec.epsilon
        priorities = priorities.clip(0, self.highest)
        singles = priorities.clip(max=np.finfo(np.float32).max).astype(np.float32)
        for guess in singles.astype(np.float64).clip(max=self.highest), np.zeros(1):
            priorities = np.where(self._masses_of(guess) == masses, guess, priorities)
        return priorities

    def move(self, move: Move) -> None:
        self.masses = move.column(self.masses)
        super().move(move)

    def close(self) -> None:
        self._ring.remove_column(self.masses)

    def save(self) -> Iterable[Encoded]:
        for sender, (stamps, positions) in self.awaited.items():
            yield Code.AWAITED, [NUMBER.pack(sender), stamps, positions]

    def save_steps(self, stop: int, slice_bytes: int) -> Iterable[Encoded]:
        start = 0
        while (start := max(start, self._ring.tail)) < stop:
            end = min(start + slice_bytes // self.slot_bytes, stop)
            yield Code.MASSES, [NUMBER.pack(start), self._ring.read(self.masses, start, end)]
            start = end

    def loaders(self) -> Loaders:
        return {Code.AWAITED: self._load_awaited, Code.MASSES: self._load_masses}

    def _load_awaited(self, buffers: Buffers, relocate: Relocate) -> None:
        stamps, positions = (np.frombuffer(each, "<i8") for each in buffers[1:])
        self.awaited[NUMBER.unpack(buffers[0])[0]] = stamps, relocate(positions)

    def _load_masses(self, buffers: Buffers, relocate: Relocate) -> None:
        [start], masses = NUMBER.unpack(buffers[0]), np.frombuffer(buffers[1], "<f8")
        positions = relocate(np.arange(start, start + len(masses)))
        held = self._ring.holds(positions)
        self.masses[self._ring.slot_of(positions[held])] = masses[held]

    def _masses_of(self, priorities: Array) -> Array:
        masses: Array = np.maximum((priorities + self._spec.epsilon) ** self._exponent, MIN_MASS)
        return masses
