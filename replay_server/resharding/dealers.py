"""Splits the spool's steps among the new shards."""

import secrets
from collections.abc import Iterator

import numpy as np

from replay_common.arrays import Array
from replay_common.codecs import Compressed
from replay_common.steps import Steps
from replay_server.core.store.columns import ROW_BITS
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.table import TableShard
from replay_server.resharding.dealing import deal_episodes, deal_items
from replay_server.resharding.spool import ages_of

_EPISODE = np.dtype([("sender", "<u8"), ("name", "<u8"), ("length", "<i8"), ("age", "<i8")])


def episodes_of(table: TableShard) -> Array:
    """One for each of the store's entries. Its length is 0 if it is unused, or was deleted."""
    if not isinstance(store := table.store, EpisodeStore):
        return np.zeros(0, _EPISODE)
    entries = store.entries
    episodes = np.zeros(len(entries["name"]), _EPISODE)
    episodes["sender"], episodes["name"] = entries["sender"], entries["name"]
    is_kept = ~store.deleted.flags[entries["newest"]]
    episodes["length"] = (entries["length"] - entries["first"]) * is_kept
    episodes["age"] = ages_of(table, entries["newest"])
    return episodes


class ItemDealer:
    def __init__(self, like: TableShard) -> None:
        spec, self._dealt = like.spec, 0
        self._shards = spec.shards
        compressed = {
            number: codec.rows_per_chunk
            for number, field in enumerate(like.schema.fields)
            if isinstance(codec := spec.codec(field), Compressed) and not spec.is_mutable(field)
        }
        self._chunked = max(compressed, key=compressed.__getitem__, default=None)

    def deal(self, steps: Steps) -> Iterator[tuple[int, Steps]]:
        order, steps.stamps = steps.order(), None
        assert order is not None
        targets = deal_items(self._chunks(steps)[order], self._dealt, self._shards)
        self._dealt += steps.count
        for shard in _newest_last(targets):
            yield shard, steps.select(order[targets == shard])

    def _chunks(self, steps: Steps) -> Array:
        """A number for each stretch of items that were compressed together."""
        if self._chunked is None:
            return np.arange(steps.count)
        cells = steps.rest[self._chunked]
        return np.cumsum((cells % (1 << ROW_BITS) == 0) | (np.diff(cells, prepend=0) != 1))


class EpisodeDealer:
    def __init__(self, episodes: Array, shards: int) -> None:
        """`episodes` are those of every old shard, end to end."""
        held = np.flatnonzero(episodes["length"])
        held = held[np.argsort(episodes["age"][held], kind="stable")]
        self._targets = np.zeros(len(episodes), np.int64)
        self._targets[held] = deal_episodes(episodes["length"][held], shards)
        # An episode that lost its shard went on under the same name, and the pieces may now meet.
        self._names = episodes["name"].copy()
        by_name = held[np.lexsort((self._names[held], episodes["sender"][held]))]
        names = episodes[["sender", "name"]][by_name]
        repeated = by_name[1:][names[1:] == names[:-1]]
        self._names[repeated] = secrets.randbits(62) + np.arange(len(repeated))

    def deal(self, steps: Steps) -> Iterator[tuple[int, Steps]]:
        assert steps.runs is not None
        steps.runs = runs = steps.runs.copy()
        targets = self._targets[runs["episode"]]
        runs["episode"] = self._names[runs["episode"]]
        for shard in _newest_last(np.repeat(targets, runs["length"])[steps.order()]):
            yield shard, steps.select_runs(np.flatnonzero(targets == shard))


def _newest_last(targets: Array) -> list[int]:
    """The shards among these, ending with that of the last step."""
    shards: list[int] = np.flatnonzero(np.bincount(targets)).tolist()
    return sorted(shards, key=lambda shard: shard == targets[-1])
