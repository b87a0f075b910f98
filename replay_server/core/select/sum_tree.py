"""A sum tree that is walked and mended for a whole batch at once.

A batch pays for NumPy calls more than for arithmetic, so the tree is wide and shallow.
"""

import numpy as np

from replay_common.arrays import Array
from replay_server.core.store.ring import FAN_OUT

_TOP_NODES = 4096  # so few are searched faster as one running sum
_JUST_BELOW = 1 - 2.0**-52
_RUNNING_SUMS = np.tri(FAN_OUT + 1, FAN_OUT, -1)  # row i adds up the first i children
_ONES = np.ones(FAN_OUT)
# Touched leaves wait until a draw needs the sums, or until there are this many.
_MOST_TOUCHED = 32_768
_LEAVES_PER_TOUCH = 64  # what one more array in that list counts as
_WORTH_THINNING = 512  # nodes: fewer are quicker to add up twice
_RETRY_FACTOR = 0.618  # moves a point far from its edge, and onto no round number


class SumTree:
    """Leaf i weighs `masses[i]` times `drawable[i]`. Either array may be left out.

    Several trees share one array of masses, so each costs two bytes for a leaf, not nine. After
    changing either array, `touch` the leaves. Parents are recomputed from their children, never
    adjusted by differences, so no rounding error builds up.
    """

    def __init__(self, drawable: Array | None, masses: Array | None) -> None:
        self._masses = masses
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

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        points.sort()
        return rng.permutation(self.find(points))

    def masses(self, slots: Array) -> Array:
        return np.ones(len(slots)) if self._masses is None else self._masses[slots]

    def find(self, targets: Array) -> Array:
        """The leaves that hold these points of [0, total). One that weighs 0 is never found.

        It is quicker if the points are sorted.
        """
        rest = np.minimum(targets, self.total * _JUST_BELOW)
        nodes: Array = self._running[1:].searchsorted(rest, "right")
        rest -= self._running.take(nodes)
        count = len(rest)
        draws = np.arange(count)
        for level in reversed(range(len(self._levels))):
            children = self._children(level, nodes)
            running = _RUNNING_SUMS @ children.T  # [FAN_OUT + 1, draws]
            # Rounding may have left a point at or past its node's sum.
            np.minimum(rest, running[-1] * _JUST_BELOW, out=rest)
            passed = np.add.reduce((running[1:-1] <= rest).view(np.uint8), 0, np.uint8)
            chosen = passed.astype(np.int64)
            nodes = nodes * FAN_OUT + chosen
            if level:
                rest -= running.take(chosen * count + draws)
        # BLAS may add up two rows in different orders, and so leave an empty leaf a hair's width.
        weights = children.take(draws * FAN_OUT + chosen)
        if np.count_nonzero(weights) < count:
            empty = weights == 0
            nodes[empty] = self.find(targets[empty] * _RETRY_FACTOR)
        return nodes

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
        for level, sums in enumerate(self._levels):
            nodes = nodes // FAN_OUT
            if len(nodes) > _WORTH_THINNING:  # drop the repeats of a node, as inserts leave them
                nodes = np.append(nodes[:-1][nodes[1:] != nodes[:-1]], nodes[-1])
            sums[nodes] = self._children(level, nodes) @ _ONES
        np.add.accumulate(self._levels[-1], out=self._running[1:])
