"""Pages of a table's contents, for those who want all of it or a look at it."""

from replay_common.limits import MAX_REQUEST_RUNS, MIB
from replay_common.steps import Steps
from replay_server.core.store.columns import BlobColumn
from replay_server.core.table import TableShard

_PAGE_BYTES = 2 * MIB


def read_page(table: TableShard, start: int, stop: int) -> Steps:
    """The first of the steps between these positions, which must be held, as plain rows."""
    most = min(max(_PAGE_BYTES // max(table.schema.row_bytes, 1), 1), MAX_REQUEST_RUNS)
    stop = start + table.store.steps_within(
        start, min(start + most, stop), _PAGE_BYTES, BlobColumn.sizes
    )
    steps = table.store.hand_out(table.store.read(start, stop)).unpack(table.schema)
    slots = table.ring.slots_between(start, stop)
    in_page_order = slots if steps.stamps is None else slots[steps.stamps]
    steps.priorities = table.selector.priorities(in_page_order)
    return steps
