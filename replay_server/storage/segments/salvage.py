"""Reads all of a disk table's chunks, and deletes the steps of those that are damaged."""

import errno
import logging

import numpy as np

from replay_common.arrays import Array, spans
from replay_common.limits import MIB
from replay_common.steps import Name, names_of
from replay_server.core import altering
from replay_server.core.store.episodes import EpisodeStore
from replay_server.core.table import TableShard
from replay_server.storage.segments.files import SegmentFiles, unsound

log = logging.getLogger("replay_server")

_READ_CHUNKS, _READ_BYTES = 1 << 14, 16 * MIB  # at once


def delete_damaged(table: TableShard, files: SegmentFiles) -> bool:
    """Returns whether there were any. An episode goes whole, since views read across its steps."""
    before, found = table.size, False
    for field, column in table.store.filed.items():
        numbers = np.flatnonzero(column.references["place"])
        numbers = numbers[np.argsort(column.references["place"][numbers])]
        references, is_lost = column.references[numbers], np.zeros(len(numbers), bool)
        for span in spans(references["size"].astype(np.int64), _READ_CHUNKS, _READ_BYTES):
            is_lost[span] = _are_lost(files, references[span])
        if is_lost.any():
            found = True
            _delete_steps(table, field, numbers[is_lost])
            column.blank(numbers[is_lost])
    if found:
        log.warning(
            "%s has segments that are damaged or missing; going on without %s steps",
            files.directory,
            f"{before - table.size:,}",
        )
    return found


def _are_lost(files: SegmentFiles, references: Array) -> Array:
    try:
        return unsound(references, files.read_unchecked(references))
    except OSError as error:
        if error.errno != errno.EIO:  # anything but a bad sector is no fault of the data
            raise
        if len(references) == 1:
            return np.ones(1, bool)
        return np.concatenate([_are_lost(files, half) for half in np.array_split(references, 2)])


def _delete_steps(table: TableShard, field: int, chunks: Array) -> None:
    store, ring, column = table.store, table.ring, table.store.filed[field]
    slots = ring.slots_between(ring.tail, ring.head)
    is_hit = column.are_in(column.cells[slots], chunks)
    if isinstance(store, EpisodeStore) and field < table.schema.obs_fields:
        [following] = store.observations("", store.after[slots], [field]).values()
        is_hit |= column.are_in(following, chunks)
    names: list[Name] = []
    if len(slots := slots[is_hit]):
        slots, names = store.whole(slots)
    for steps in table.intake.waiting():
        assert steps.runs is not None
        rows = column.are_in(steps.columns[field], chunks)
        names += names_of(steps.runs[np.logical_or.reduceat(rows, steps.first_rows(field))])
    altering.delete(table, ring.position_of(slots), names)
