"""What a table asks of its selector. The defaults suit one that ignores priorities."""

import abc
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from replay_common.arrays import Array
from replay_common.settings import TableSpec
from replay_common.steps import LatePriorities, Steps
from replay_server.core.records import Encoded, Loaders
from replay_server.core.store.ring import Move, Ring


class Urn(Protocol):
    """Slots, each with a mass, laid end to end from 0 to `total`."""

    @property
    def total(self) -> float: ...

    def slots_at(self, points: Array, rng: np.random.Generator) -> Array:
        """The slots that hold these points, which are in random order. So is the result."""

    def masses(self, slots: Array) -> Array: ...

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Slots, with replacement, and their masses."""
        slots = self.slots_at(rng.random(count) * self.total, rng)
        return slots, self.masses(slots)


class WholeUrn(Urn, Protocol):
    def touch(self, slots: Array) -> None:
        """The masses of these slots have changed."""

    def part(self, spans: list[slice]) -> Urn:
        """Only these slots, which must be held. It is good until the next change."""


class Selector(abc.ABC):
    """Gives each step its mass. A step's chance is its mass over that of all drawable steps."""

    slot_bytes = 0
    settings: tuple[str, ...] = ()  # of the table, on which the masses depend

    def __init__(self, spec: TableSpec, ring: Ring) -> None:
        self._spec, self._ring = spec, ring
        self.highest = 1.0  # the priority that a step gets if it comes without one
        # For each sender with a priority lag: the sorted stamps of the steps that await their
        # priorities, and those steps' positions.
        self.awaited: dict[int, tuple[Array, Array]] = {}

    @abc.abstractmethod
    def urn(self, drawable: Array | None) -> WholeUrn:
        """Over the slots whose flags are set; or with None, over all that are held."""

    def note(self, priorities: Array) -> None:
        """Takes these into account for `highest`. Here and below, NaN is no priority."""
        return None

    def added(self, slots: Array, priorities: Array | None) -> None:
        return None

    def evicted(self, slots: Array) -> None:
        return None

    def update(self, slots: Array, priorities: Array) -> Array:
        """Returns the slots whose masses may have changed."""
        return slots[:0]

    def match_late(
        self, sender: int, late: LatePriorities, steps: Steps | None
    ) -> tuple[Array, Array]:
        """The positions of the steps that `late` names, and their priorities.

        `steps` came in the same request, and are the newest in the ring.
        """
        return late.stamps[:0], late.priorities[:0]

    def priorities(self, slots: Array) -> Array | None:
        return None

    def move(self, move: Move) -> None:
        self._ring = move.ring

    def close(self) -> None:
        """Gives up its columns of the ring, since another selector takes its place."""
        return None

    def save(self) -> Iterable[Encoded]:
        return ()

    def save_steps(self, stop: int, slice_bytes: int) -> Iterable[Encoded]:
        """What it holds for each step before `stop`. The table may change between two records."""
        return ()

    def loaders(self) -> Loaders:
        return {}
