"""Every step is equally likely."""

import numpy as np

from replay_common.arrays import Array
from replay_server.core.select.selector import Selector, Urn, WholeUrn
from replay_server.core.select.sum_tree import SumTree
from replay_server.core.store.ring import Ring


class Uniform(Selector):
    def urn(self, drawable: Array | None) -> WholeUrn:
        return _EveryStep(self._ring) if drawable is None else SumTree(drawable, None)


class _EveryStep(WholeUrn):
    """Each step that is held weighs 1, so no tree is needed."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring

    @property
    def total(self) -> float:
        return len(self._ring)

    def touch(self, slots: Array) -> None:
        pass

    def part(self, spans: list[slice]) -> Urn:
        return _Spans(spans)

    def slots_at(self, points: Array, rng: np.random.Generator) -> Array:
        ring = self._ring
        first = ring.tail % ring.slots
        wrapped = max(first + len(ring) - ring.slots, 0)  # held in the lowest slots
        ranks = np.minimum(points.astype(np.int64), len(ring) - 1)
        slots: Array = ranks + 1
        if first > wrapped:
            slots += (ranks >= wrapped) * (first - wrapped)
        return slots

    def masses(self, slots: Array) -> Array:
        return np.ones(len(slots))


class _Spans(Urn):
    def __init__(self, spans: list[slice]) -> None:
        self._edges = np.cumsum([0, *(span.stop - span.start for span in spans)])
        self._shifts = np.array([span.start for span in spans], np.int64) - self._edges[:-1]

    @property
    def total(self) -> float:
        return int(self._edges[-1])

    def slots_at(self, points: Array, rng: np.random.Generator) -> Array:
        ranks = np.minimum(points.astype(np.int64), self._edges[-1] - 1)
        slots: Array = ranks + self._shifts[self._edges[1:].searchsorted(ranks, "right")]
        return slots

    def masses(self, slots: Array) -> Array:
        return np.ones(len(slots))
