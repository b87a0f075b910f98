"""Reads only the chosen fields, so that no view has to know about `fields=`."""

from typing import Any

from replay_common.arrays import Array
from replay_common.drawn import Label, Outputs


class ChosenReader:
    def __init__(self, store: Any, labels: frozenset[Label]) -> None:
        self._store, self._labels = store, labels

    def rows(self, part: str, addresses: Array) -> Outputs:
        return dict(self._store.rows(part, addresses, self._numbers(part)))

    def observations(self, name: str, addresses: Array) -> Outputs:
        return dict(self._store.observations(name, addresses, self._numbers(name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def _numbers(self, name: str) -> list[int]:
        return sorted(n for each, n in self._labels if each == name and n is not None)
