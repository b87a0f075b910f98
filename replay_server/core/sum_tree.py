"""A sum tree that is walked and mended for a whole batch at once."""

import numpy as np

from replay_client.data.arrays import Array

FAN_OUT = 8  # a node's children fill one cache line
_TOP_NODES = 4096  # so few are searched faster as one running sum
_JUST_BELOW = 1 - 2.0**-52


class SumTree:
    """Leaf i weighs `masses[i]` where `drawable[i]`, and 0 elsewhere. Without masses it weighs 1.

    Several trees share one array of masses, so each costs two bytes for a leaf, not nine. After
    changing either array, `touch` the leaves. Parents are recomputed from their children, never
    adjusted by differences, so no rounding error builds up.
    """

    def __init__(self, drawable: Array, masses: Array | None) -> None:
        self._drawable = drawable.reshape(-1, FAN_OUT)
        self._masses = None if masses is None else masses.reshape(-1, FAN_OUT)
        self._levels: list[Array] = []  # from the leaves' parents up
        nodes = len(self._drawable)
        while not self._levels or len(self._levels[-1]) > _TOP_NODES:
            above = -(-nodes // FAN_OUT)
            self._levels.append(np.zeros(above * FAN_OUT))
            nodes = above
        self._running = np.zeros(len(self._levels[-1]) + 1)
        self._touched: list[Array] = []
        self._touched_leaves = 0

    def touch(self, leaves: Array) -> None:
        self._touched.append(leaves)
        self._touched_leaves += len(leaves) + 64
        if self._touched_leaves > 32_768:
            self._mend()

    @property
    def total(self) -> float:
        self._mend()
        return float(self._running[-1])

    def find(self, targets: Array) -> Array:
        """The leaves that hold these points of [0, total). One that weighs 0 is never found."""
        targets = np.minimum(targets, self.total * _JUST_BELOW)
        nodes: Array = np.searchsorted(self._running, targets, side="right") - 1
        targets -= self._running.take(nodes)
        count = len(targets)
        running = np.zeros((FAN_OUT + 1, count))  # of each draw's children
        columns = np.arange(count)
        for level in reversed(range(len(self._levels))):
            children = self._children(level, nodes).T
            for child in range(FAN_OUT):
                np.add(running[child], children[child], out=running[child + 1])
            # Rounding may have left a target at or past its node's sum.
            np.minimum(targets, running[-1] * _JUST_BELOW, out=targets)
            passed = np.add.reduce((running[1:-1] <= targets).view(np.uint8), 0, np.uint8)
            chosen = passed.astype(np.int64)
            targets -= running.reshape(-1).take(chosen * count + columns)
            nodes = nodes * FAN_OUT + chosen
        return nodes

    def _children(self, level: int, nodes: Array) -> Array:
        """[nodes, FAN_OUT]"""
        if level:
            return self._levels[level - 1].reshape(-1, FAN_OUT).take(nodes, axis=0)
        drawable = self._drawable.take(nodes, axis=0).astype(np.float64)
        if self._masses is not None:
            drawable *= self._masses.take(nodes, axis=0)
        return drawable

    def _mend(self) -> None:
        if not self._touched:
            return
        nodes = np.concatenate(self._touched)
        self._touched, self._touched_leaves = [], 0
        for level, sums in enumerate(self._levels):
            nodes = nodes // FAN_OUT
            if len(nodes) > 1:  # inserts touch neighbours; other repeats do no harm
                nodes = nodes[np.concatenate([[True], nodes[1:] != nodes[:-1]])]
            sums[nodes] = np.einsum("ij->i", self._children(level, nodes))
        np.cumsum(self._levels[-1], out=self._running[1:])
