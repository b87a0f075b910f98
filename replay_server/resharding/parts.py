"""Restores one old shard's part of a table, with no limit that could evict a step."""

import dataclasses

import numpy as np

from replay_common import limits
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_server.core import altering
from replay_server.core.table import NO_LIMIT, TableShard, slots_for
from replay_server.resharding.stored import StoredTable
from replay_server.storage import layout
from replay_server.storage.ring.restore import RingRestore


def empty_part(spec: TableSpec, shard: int, slots: int = 1) -> TableShard:
    sized = dataclasses.replace(spec, capacity=slots * spec.shards)
    return TableShard(sized, shard, NO_LIMIT, np.random.default_rng())


def restored_part(stored: StoredTable, shard: int, schema: Schema) -> TableShard:
    """As its shard would have it, once it had caught up with the catalogue and its actors left."""
    table = _restored(stored, shard, schema)
    if table.epoch < stored.epoch:
        altering.clear(table, stored.epoch)
    for keys in stored.keys_to_delete(shard):
        if table.size and table.keys.starts:
            altering.delete(table, *altering.to_delete(table, keys))
    for sender, episodes in table.unfinished_senders().items():
        table.dismiss(sender, 0.0, episodes)
    return table


def _restored(stored: StoredTable, shard: int, schema: Schema) -> TableShard:
    """The files say what was evicted, but only reading them shows how large a ring they need."""
    spec, folder = stored.spec(len(stored.parts)), stored.parts[shard]

    def restore_into(slots: int) -> RingRestore:
        table = empty_part(spec, shard, slots)
        return RingRestore(folder, table, False, _release_evicted, stored.epoch)

    if (state := restore_into(1).state) is None:
        return empty_part(spec, shard)
    evicted = state.counters[0]
    # An unused slot takes no memory, so guess generously at what follows the blocks.
    files = [folder / layout.SNAPSHOT, *layout.journals_in(folder).values()]
    room = 2 * sum(path.stat().st_size for path in files) + limits.MAX_REQUEST_BYTES
    unbounded = dataclasses.replace(spec, capacity=NO_LIMIT)
    slots = state.inserted - evicted + slots_for(schema, unbounded, shard, room)
    while True:
        (restore := restore_into(slots)).run()
        table = restore.table
        waiting = sum(steps.count for steps in table.intake.waiting())
        if (needed := table.inserted + waiting - evicted) <= slots:
            return table
        slots = needed
        altering.clear(table, table.epoch)  # which frees its memory at once


def _release_evicted(table: TableShard, allowance: int) -> None:
    table.trim(NO_LIMIT)
