"""Pages of a table's contents, for those who want all of it or a look at it."""

from replay_common.limits import MAX_REQUEST_RUNS, MIB
from replay_common.steps import Steps
from replay_common.unpacking import unpack
from replay_server.core.table import TableShard

_PAGE_BYTES = 2 * MIB


def read_page(table: TableShard, start: int, stop: int) -> Steps:
    """The first of the steps between these positions, which must be held. Fields are plain."""
    most = min(max(_PAGE_BYTES // max(table.schema.row_bytes, 1), 1), MAX_REQUEST_RUNS)
    stop = min(start + most, stop)
    packed = table.store.hand_out(table.store.read(start, stop))
    columns = packed.steps.columns
    for number, chunks in packed.chunks.items():
        row_bytes = table.schema.fields[number].row_bytes
        [columns[number]] = unpack(chunks, row_bytes, [columns[number]])
    steps, slots = packed.steps.with_columns(columns), table.ring.slots_between(start, stop)
    in_page_order = slots if steps.stamps is None else slots[steps.stamps]
    steps.priorities = table.selector.priorities(in_page_order)
    return steps
