"""A sum tree that is walked and mended for a whole batch at once.

A batch pays for NumPy calls more than for arithmetic, so the tree is wide and shallow. Where no
leaf weighs many times the mean, draws skip the walk: see `SumTree.draw`.
"""

from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array
from replay_server.core.select.selector import Urn
from replay_server.core.store.ring import FAN_OUT

_TOP_NODES = 4096  # so few are searched faster as one running sum
_JUST_BELOW = 1 - 2.0**-52
_RUNNING_SUMS = np.tri(FAN_OUT + 1, FAN_OUT, -1)  # row i adds up the first i children
_ONES = np.ones(FAN_OUT)
# Touched leaves wait until a draw needs the sums, or until there are this many.
_MOST_TOUCHED = 32_768
_LEAVES_PER_TOUCH = 64  # what one more array in that list counts as
_WORTH_THINNING = 256  # repeated nodes: fewer are quicker to add up twice
_WORTH_ALL = 8  # If over one in so many of a level's nodes are to be mended, all of them are.
# A walk costs as much as so many tries at rejection: for each batch, and for each draw in it.
_WALK_TRIES, _WALK_TRIES_EACH = 4096, 10
_MOST_TRIES = 32_768  # at once, so that they stay in the cache
_RETRY_FACTOR = 0.618  # moves a point far from its edge, and onto no round number

_Piece = tuple[Array, Array, Array]  # for some nodes: heights above the leaves, numbers and weights


class SumTree(Urn):
    """Leaf i weighs `masses[i]` times `drawable[i]`. Either array may be left out.

    Several trees share one array of masses, so each costs two bytes for a leaf, not nine. After
    changing either array, `touch` the leaves. Parents are recomputed from their children, never
    adjusted by differences, so no rounding error builds up.
    """

    def __init__(self, drawable: Array | None, masses: Array | None) -> None:
        self._masses, self._drawable = masses, drawable
        self._heaviest = float(masses is None)  # no leaf weighs more
        self._walked = 0  # draws, since that was last worked out anew
        self._factors = [
            each.reshape(-1, FAN_OUT) for each in (masses, drawable) if each is not None
        ]
        self._levels: list[Array] = []  # from the leaves' parents up
        nodes = len(self._factors[0])
        while not self._levels or len(self._levels[-1]) > _TOP_NODES:
            above = -(-nodes // FAN_OUT)
            self._levels.append(np.zeros(above * FAN_OUT))
            nodes = above
        self._running = np.zeros(len(self._levels[-1]) + 1)
        self._touched: list[Array] = []
        self._touched_leaves = 0

    def touch(self, slots: Array) -> None:
        self._touched.append(slots)
        self._touched_leaves += len(slots) + _LEAVES_PER_TOUCH
        if self._touched_leaves > _MOST_TOUCHED:
            self._mend()

    @property
    def total(self) -> float:
        self._mend()
        return float(self._running[-1])

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """By rejection, if that is quicker. It gives the same chances as a walk.

        A try picks any leaf, and keeps it with a chance of its weight over the heaviest's.
        """
        total = self.total
        # The leaves past the last top node with weight are empty, as while a table fills.
        reach = int(self._running.searchsorted(total)) * FAN_OUT ** len(self._levels)
        reach = min(reach, self._factors[0].size)
        tries = reach * self._heaviest / total  # for each draw
        if count * tries > _WALK_TRIES + count * _WALK_TRIES_EACH:
            self._walked += count
            if self._masses is not None and self._walked > len(self._masses) // FAN_OUT:
                self._heaviest, self._walked = float(self._masses.max()), 0  # It may have fallen.
            return super().draw(rng, count)
        kept, nearly_always_enough = [], int((count + 3 * count**0.5 + 3) * tries)
        for start in range(0, nearly_always_enough, _MOST_TRIES):
            picks, bars = rng.random((2, min(nearly_always_enough - start, _MOST_TRIES)))
            leaves = (picks * reach).astype(np.int64)
            if self._masses is not None:
                leaves = leaves.compress(bars * self._heaviest < self._masses.take(leaves))
            if self._drawable is not None:
                leaves = leaves.compress(self._drawable.take(leaves))
            kept.append(leaves[:count])
            count -= len(kept[-1])
        if count:
            kept.append(super().draw(rng, count)[0])
        slots = kept[0] if len(kept) == 1 else np.concatenate(kept)
        return slots, self.masses(slots)

    def slots_at(self, points: Array, rng: np.random.Generator) -> Array:
        points.sort()
        return rng.permutation(self.find(points))

    def masses(self, slots: Array) -> Array:
        return np.ones(len(slots)) if self._masses is None else self._masses.take(slots)

    def find(self, targets: Array) -> Array:
        """The leaves that hold these points of [0, total). One that weighs 0 is never found.

        It is quicker if the points are sorted.
        """
        rest = np.minimum(targets, self.total * _JUST_BELOW)
        nodes: Array = self._running[1:].searchsorted(rest, "right")
        rest -= self._running.take(nodes)
        leaves, weights = self.descend(len(self._levels), nodes, rest)
        if np.count_nonzero(weights) < len(weights):
            leaves[weights == 0] = self.find(targets[weights == 0] * _RETRY_FACTOR)
        return leaves

    def descend(self, height: int, nodes: Array, rest: Array) -> tuple[Array, Array]:
        """From points inside nodes that stand this high above the leaves, to leaves and weights.

        BLAS may add up two rows in different orders, and so leave an empty leaf a hair's width.
        The caller must try again where a weight is 0.
        """
        count = len(rest)
        draws = np.arange(count)
        for level in reversed(range(height)):
            children = self._children(level, nodes)
            running = _RUNNING_SUMS @ children.T  # [FAN_OUT + 1, draws]
            # Rounding may have left a point at or past its node's sum.
            np.minimum(rest, running[-1] * _JUST_BELOW, out=rest)
            passed = np.add.reduce((running[1:-1] <= rest).view(np.uint8), 0, np.uint8)
            chosen = passed.astype(np.int64)
            nodes = nodes * FAN_OUT + chosen
            if level:
                rest -= running.take(chosen * count + draws)
        return nodes, children.take(draws * FAN_OUT + chosen)

    def part(self, spans: list[slice]) -> "_Part":
        self._mend()
        pieces = [piece for span in spans for piece in self._cover(span.start, span.stop)]
        return _Part(self, pieces)

    def _cover(self, start: int, stop: int) -> Iterator[_Piece]:
        """The fewest nodes that have just these leaves under them."""
        for height in range(len(self._levels) + 1):
            low, high = -(-start // FAN_OUT), stop // FAN_OUT  # the parents that lie wholly inside
            is_last = height == len(self._levels) or low >= high
            edges = [start, stop] if is_last else [start, low * FAN_OUT, high * FAN_OUT, stop]
            nodes = np.concatenate(list(map(np.arange, edges[::2], edges[1::2])))
            if height:
                weights = self._levels[height - 1][nodes]
            else:
                weights = np.prod(
                    [each.reshape(-1)[nodes] for each in self._factors], 0, np.float64
                )
            yield np.full(len(nodes), height), nodes, weights
            if is_last:
                return
            start, stop = low, high

    def _children(self, level: int, nodes: Array) -> Array:
        """[nodes, FAN_OUT]"""
        if level:
            return self._levels[level - 1].reshape(-1, FAN_OUT).take(nodes, axis=0)
        weights = self._factors[0].take(nodes, axis=0).astype(np.float64, copy=False)
        for factor in self._factors[1:]:
            weights *= factor.take(nodes, axis=0)
        return weights

    def _mend(self) -> None:
        if not self._touched:
            return
        nodes = self._touched[0] if len(self._touched) == 1 else np.concatenate(self._touched)
        self._touched, self._touched_leaves = [], 0
        if self._masses is not None and len(nodes):
            masses = self._masses.take(nodes)
            self._heaviest = max(self._heaviest, float(masses[masses.argmax()]))
        for level, sums in enumerate(self._levels):
            nodes = nodes // FAN_OUT
            if len(nodes) > _WORTH_THINNING:
                is_repeat = nodes[1:] == nodes[:-1]  # as inserts leave them
                if np.count_nonzero(is_repeat) > _WORTH_THINNING:
                    nodes = np.append(nodes[:-1][~is_repeat], nodes[-1])
            if level and len(nodes) * _WORTH_ALL > len(sums):
                below = self._levels[level - 1].reshape(-1, FAN_OUT)
                np.matmul(below, _ONES, out=sums[: len(below)])
                continue
            sums[nodes] = self._children(level, nodes) @ _ONES
        np.add.accumulate(self._levels[-1], out=self._running[1:])


class _Part(Urn):
    """Some of a tree's leaves. It adds up those alone, so heavy ones outside cost no precision."""

    def __init__(self, tree: SumTree, pieces: list[_Piece]) -> None:
        self._tree = tree
        nothing = np.zeros(0, np.int64)
        heights, nodes, weights = map(np.concatenate, zip((nothing,) * 3, *pieces, strict=True))
        self._heights, self._nodes = heights[weights > 0], nodes[weights > 0]
        self._running = np.append(0.0, np.cumsum(weights[weights > 0]))

    @property
    def total(self) -> float:
        return float(self._running[-1])

    def slots_at(self, points: Array, rng: np.random.Generator) -> Array:
        rest = np.minimum(points, self.total * _JUST_BELOW)
        chosen = self._running[1:].searchsorted(rest, "right")
        rest -= self._running[chosen]
        leaves, heights = self._nodes[chosen], self._heights[chosen]
        is_empty = np.zeros(len(points), bool)
        for height in range(1, heights.max() + 1):
            if len(some := np.flatnonzero(heights == height)):
                leaves[some], weights = self._tree.descend(height, leaves[some], rest[some])
                is_empty[some] = weights == 0
        if is_empty.any():
            leaves[is_empty] = self.slots_at(points[is_empty] * _RETRY_FACTOR, rng)
        drawn: Array = leaves
        return drawn

    def masses(self, slots: Array) -> Array:
        return self._tree.masses(slots)
