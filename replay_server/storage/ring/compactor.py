"""When a ring's snapshot is due, and which of its blocks are kept."""

from replay_common.limits import MIB
from replay_server.core.records import Code
from replay_server.core.table import TableShard
from replay_server.storage import layout
from replay_server.storage.compactor import SLACK, Compactor
from replay_server.storage.ring.restore import RingRestore
from replay_server.storage.ring.snapshot import RingSnapshot, schema_records

# A snapshot is due when the journal passes half the table's bytes and this much. With the wait of
# inserts, that bounds the disk at three tables.
_SNAPSHOT_AFTER = 8 * MIB
# A journal may serve as a block if it is at most this much larger than its rows would be, and at
# most this part of the table: a block stays on the disk until its last row is evicted.
_BLOCK_OVERHEAD, _BLOCK_SHARE = 1.25, 0.75


class RingCompactor(Compactor[TableShard]):
    def __init__(self, restore: RingRestore) -> None:
        super().__init__(restore)
        self._segments = restore.segments
        self._blocks = restore.state.blocks if restore.state and not restore.damaged else {}
        # If the current journal is the only one: the table's `inserted` when it began.
        self._journal_start: int | None = None
        self._block_start: int | None = None  # the same of the last one, if it is to be a block

    async def start(self) -> None:
        await super().start()
        if self._segments.outdated and self._journal_start is None:  # it has taken no snapshot
            self._blocks = {}
            await self.take_snapshot()
        if self.table.spec.storage == "memory":
            self._segments.delete_all()

    def _journal_is_long(self) -> bool:
        return self._weight > _SNAPSHOT_AFTER + self.table.bytes // 2

    def _journal_is_mostly_rows(self) -> bool:
        """Then it is kept as a block, and its rows are not written a second time."""
        table = self.table
        if self._journal_start is None or self.journal_has_gaps:
            return False
        if not len(table.ring) or not table.intake.keeps_order:
            return False
        rows_bytes = (table.inserted - self._journal_start) * table.bytes / len(table.ring)
        most = min(_BLOCK_OVERHEAD * rows_bytes, _BLOCK_SHARE * table.bytes + SLACK)
        return self._weight <= most

    def _begin_journal(self) -> None:
        self._block_start = self._journal_start if self._journal_is_mostly_rows() else None
        if self._block_start is not None:
            self.journal.append(Code.END, [])
        self.journal.rotate(schema_records(self.table))

    def _writer(self) -> RingSnapshot:
        self._journal_start = None
        writer = RingSnapshot(self.directory, self.table, self.journal.generation, self._blocks)
        if self._block_start is not None:
            writer.keep_journal(self._block_start)
        self._state = writer.state
        return writer

    def _committed(self) -> None:
        self._blocks, self._journal_start = self._state.blocks, self._state.inserted

    def delete_steps(self) -> None:
        self._blocks, self._journal_start = {}, None
        self._delete_unused(0)

    def _delete_unused(self, generation: int) -> None:
        super()._delete_unused(generation)
        for path in layout.blocks_in(self.directory):
            if path.name not in self._blocks:
                path.unlink(missing_ok=True)
