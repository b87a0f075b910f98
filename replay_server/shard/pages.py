"""Pages of a table's contents, for those who want all of it or a look at it."""

import numpy as np

from replay_common.limits import MAX_REQUEST_RUNS, MIB
from replay_common.steps import ChunkedSteps, Steps
from replay_server.core.table import TableShard

_PAGE_BYTES = 2 * MIB


def read_page(table: TableShard, start: int, stop: int) -> tuple[Steps | None, int]:
    """The first of the steps between these positions, as plain rows, and where they stop.

    The positions must be held. There are no steps only if all were deleted. It waits for a disk
    table's files, so a shard that is serving calls `ServedTable.read_page` instead.
    """
    page, stop = packed_page(table, start, stop)
    if page is None:
        return None, stop
    table.store.load(page.chunks)
    return page.unpack(table.schema), stop


def packed_page(table: TableShard, start: int, stop: int) -> tuple[ChunkedSteps | None, int]:
    ring, deleted, origin = table.ring, table.store.deleted, start
    while deleted.held and start < stop:
        flags = ring.read(deleted.flags, start, min(start + MAX_REQUEST_RUNS, stop))
        start += (skipped := len(flags) if flags.all() else int(flags.argmin()))
        if skipped < len(flags):
            break
    if start == stop:
        return None, stop
    most = min(max(_PAGE_BYTES // max(table.schema.row_bytes, 1), 1), MAX_REQUEST_RUNS)
    stop = start + table.store.steps_within(
        start, min(start + most, stop), _PAGE_BYTES, lambda column, cells: column.value_sizes(cells)
    )
    steps, slots = table.store.read(start, stop), ring.slots_between(start, stop)
    slots = slots if steps.stamps is None else slots[steps.stamps]
    steps.priorities = table.selector.priorities(slots)
    if start > origin or deleted.flags[slots].any():
        steps.stamps = ring.position_of(slots) - origin
        steps = steps.select(np.flatnonzero(~deleted.flags[slots]))
    return table.store.hand_out(steps), stop
