"""Copies a table that is drawn from: old shards to the spool, and the spool to new shards."""

import dataclasses
import gc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.schema import Schema
from replay_server.resharding.dealers import EpisodeDealer, ItemDealer, episodes_of
from replay_server.resharding.new_part import NewPart
from replay_server.resharding.parts import empty_part, restored_part
from replay_server.resharding.spool import Spool
from replay_server.resharding.stored import StoredTable, schemas_in
from replay_server.resharding.totals import Totals
from replay_server.storage.segments.files import SegmentFiles


class RingCopy:
    def __init__(self, stored: StoredTable, scratch: Path, done: Callable[[float], None]) -> None:
        """`done` is told of each further fraction of the work."""
        self._stored, self._done = stored, done
        self._schema = next(schemas_in(stored.parts), Schema({}))
        spec = stored.spec(len(stored.parts))
        segments = [SegmentFiles(each, empty_part(spec, n)) for n, each in enumerate(stored.parts)]
        self._spool, self._totals = Spool(scratch, segments), Totals(spec.shards)
        self._episodes: list[Array] = []  # of each old shard that was read

    @property
    def episodes(self) -> int | None:
        """None for plain items."""
        count = sum(int(np.count_nonzero(each["length"])) for each in self._episodes)
        return count if self._schema.episodic else None

    def run(self, targets: list[Path]) -> list[int]:
        """`targets` are the new shards' folders. Returns how many steps each has got."""
        for shard in np.argsort(self._stored.file_bytes)[::-1].tolist():
            self._read(shard)
            gc.collect()  # or the part might stay in memory beside the next
        return self._write(targets)

    def _read(self, shard: int) -> None:
        stored = self._stored
        part = restored_part(stored, shard, self._schema)
        if part.schema and part.schema != self._schema:
            raise ReplayError(
                f"{stored.parts[shard]} has other fields than an earlier shard's part of table "
                f"{stored.table.name!r}. Bring the folders of one cluster together"
            )
        first_entry = sum(map(len, self._episodes))
        self._spool.add(part, first_entry, lambda done: self._done(done / 2 / len(stored.parts)))
        self._episodes.append(episodes_of(part))
        self._totals.add(part)

    def _write(self, targets: list[Path]) -> list[int]:
        totals, spec = self._totals, self._stored.spec(len(targets))
        tables = [empty_part(spec, shard) for shard in range(spec.shards)]
        parts = [
            NewPart(target / self._stored.folder_name, table, self._schema)
            for target, table in zip(targets, tables, strict=True)
        ]
        totals.share_counters(tables)
        # This holds the chunks of the steps that are on their way.
        passing = empty_part(dataclasses.replace(spec, storage="memory"), 0)
        if self._schema:
            passing.set_schema(self._schema)
        dealer = (
            EpisodeDealer(np.concatenate(self._episodes), spec.shards)
            if self._schema.episodic
            else ItemDealer(passing)
        )
        order, shard = totals.newest_last(), 0
        for steps in self._spool.drain(passing, order):
            for shard, dealt in dealer.deal(steps):
                parts[shard].append(dealt, passing.store)
            self._done(steps.count / totals.size / 2)
        tables[shard].newest = totals.newest[order[-1]]  # so that `last` asks this shard
        totals.share_ledger(tables, [part.inserted for part in parts])
        for part in parts:
            part.finish(totals.knows_ratio)
        return [part.size for part in parts]
