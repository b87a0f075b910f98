"""What a view reads a table through, for one draw. `Reader` in views/view.py describes it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Label, Outputs
from replay_server.core.keys import Keys
from replay_server.core.store.store import Lend


class TableReader:
    """It reads only the chosen fields, so that no view has to know about `fields=` or `newest=`.

    What it doesn't define is the store's. A store of items has only `rows`, all that `Items` calls.
    """

    def __init__(
        self,
        store: Any,
        keys: Keys,
        rng: np.random.Generator,
        labels: frozenset[Label] | None,
        oldest: int,
        lend: Lend | None,
    ) -> None:
        """`oldest` is the position from which steps may be drawn."""
        self._store, self._keys, self.rng = store, keys, rng
        self._labels, self._oldest, self._lend = labels, oldest, lend

    def rows(self, part: str, addresses: Array, numbers: Iterable[int] | None = None) -> Outputs:
        outputs: Outputs = self._store.rows(
            part, addresses, self._chosen(part, numbers), self._lend
        )
        return outputs

    def observations(
        self, name: str, addresses: Array, numbers: Iterable[int] | None = None
    ) -> Outputs:
        outputs: Outputs = self._store.observations(
            name, addresses, self._chosen(name, numbers), self._lend
        )
        return outputs

    def keys(self, addresses: Array) -> Array:
        positions = self._store.ring.position_of(addresses.astype(np.int64))
        return np.where(addresses > 0, self._keys.of(positions), -1)

    def episode_starts(self, count: int, length: int) -> Array | None:
        starts: Array | None = self._store.episode_starts(count, length, self.rng, self._oldest)
        if starts is None and self._oldest > self._store.ring.tail:  # an older one beats none
            starts = self._store.episode_starts(count, length, self.rng, 0)
        return starts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def _chosen(self, name: str, numbers: Iterable[int] | None) -> Iterable[int] | None:
        if self._labels is None:
            return numbers
        if numbers is None:
            return sorted(n for each, n in self._labels if each == name and n is not None)
        return [number for number in numbers if (name, number) in self._labels]
