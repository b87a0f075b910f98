"""Moves a queue to its new home shard."""

import asyncio
import time
from pathlib import Path

import numpy as np

from replay_server.core.queue.group import headers_of, renumbered
from replay_server.core.queue.line import Line
from replay_server.core.queue.queue import Queue
from replay_server.core.table import NO_LIMIT
from replay_server.resharding.stored import StoredTable
from replay_server.storage import layout
from replay_server.storage.queue.restore import QueueRestore
from replay_server.storage.queue.snapshot import QueueSnapshot


def copy_queue(stored: StoredTable, targets: list[Path]) -> Queue:
    """`targets` are the new shards' folders."""
    queue = _restored(stored)
    for lease in list(queue.leases):
        queue.release(lease)
    _renumber(queue)
    [home] = stored.spec(len(targets)).holders
    (folder := targets[home] / stored.folder_name).mkdir()
    (folder / layout.journal_name(0)).touch()
    snapshot = QueueSnapshot(folder, queue, generation=0)
    asyncio.run(snapshot.write())
    snapshot.commit()
    return queue


def _restored(stored: StoredTable) -> Queue:
    """As its shard would have it, once it had caught up with the catalogue."""
    spec = stored.spec(len(stored.parts))
    [home] = spec.holders
    queue = Queue(spec, home, NO_LIMIT)
    if stored.parts[home].exists():
        QueueRestore(stored.parts[home], queue, salvage=False).run()
    if queue.epoch < stored.epoch:
        queue.clear(stored.epoch)
    for keys in stored.keys_to_delete(home):
        queue.delete(keys)
    return queue


def _renumber(queue: Queue) -> None:
    """The new keys are above all the old ones, and in the same order."""
    queue.begin_keys(0, time.time_ns())
    lines = [list(stage.ready) for stage in queue.stages]
    old_keys = [headers_of(groups)["key"] for groups in lines]
    in_order = np.sort(np.concatenate(old_keys))
    for stage, groups, keys in zip(queue.stages, lines, old_keys, strict=True):
        stage.ready = Line()
        if groups:
            new_keys = queue.next_key + in_order.searchsorted(keys)
            stage.ready.add(renumbered(groups, queue.spec.order, new_keys))
    queue.next_key += len(in_order)
