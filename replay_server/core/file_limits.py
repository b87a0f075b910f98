"""Keeps a disk table's files within its max_bytes. For a table in memory, nothing here acts."""

from replay_common.limits import MIB
from replay_server.core.table import TableShard

_SEGMENTS = 64  # in a full table, since room is freed a segment at a time
_SMALL_SEGMENT, _LARGEST_SEGMENT = 4 * MIB, 256 * MIB
_SPARE_SEGMENTS = 2  # so that inserts can go on while an emptied segment is being deleted
# Eviction can't free a segment that a long-lived chunk is in: only moving the chunk can. That
# begins when one part in eight is waste, and steps make way for waste only up to one part in five.
_WASTE_ALLOWED, _WASTE_COUNTED = 1 / 8, 1 / 5


def segment_bytes(table: TableShard) -> int:
    """The size at which a segment is full."""
    size = min(max(table.segments.used_bytes // _SEGMENTS, _SMALL_SEGMENT), _LARGEST_SEGMENT)
    limit = table.spec.max_file_bytes
    return min(size, limit // _SEGMENTS + 1) if limit else size


def allowed_waste(table: TableShard) -> int:
    """The oldest segment is always partly evicted."""
    return int(table.segments.kept_bytes * _WASTE_ALLOWED) + 2 * segment_bytes(table)


def trim_files(table: TableShard, allowance: int = 0) -> bool:
    """Evicts until the files fit, as `trim` does for memory. Returns whether it evicted any."""
    ring, tail, spared = table.ring, table.ring.tail, table.intake.spared_steps
    while (excess := _excess(table) - allowance) > 0 and len(ring) > spared:
        wanted = max(excess, segment_bytes(table) // 4 if table.store.filed else 0)
        by_mean = min(len(ring) * wanted // table.stored_bytes + 1, len(ring))
        count = table.store.steps_filed_within(ring.tail, ring.tail + by_mean, wanted)
        table.evict_to(min(ring.tail + count, ring.head - spared))
    return ring.tail > tail


def memory_for_open_episodes(table: TableShard, room: int) -> int:
    """They are measured by their memory. This lowers its `room` to what the files leave them."""
    if not (limit := table.spec.max_file_bytes) or not table.stored_bytes:
        return room
    return min(room, limit * table.bytes // table.stored_bytes)


def _excess(table: TableShard) -> int:
    """What the table holds in memory is in its files too."""
    if not (limit := table.spec.max_file_bytes):
        return 0
    segments = table.segments
    waste = min(segments.waste, int(limit * _WASTE_COUNTED))
    spare = _SPARE_SEGMENTS * segment_bytes(table)
    return table.bytes + segments.used_bytes + waste + spare - limit
