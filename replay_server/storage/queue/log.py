"""A queue's journal, and when a snapshot replaces it."""

from replay_common.limits import MIB
from replay_server.config import Fsync
from replay_server.core.queue.queue import Queue
from replay_server.storage.compactor import Compactor
from replay_server.storage.disk_log import DiskLog
from replay_server.storage.queue.restore import QueueRestore
from replay_server.storage.queue.snapshot import QueueSnapshot

# A snapshot is due when the files pass twice the queue's bytes and this much. So it frees at least
# as much as it writes.
_SNAPSHOT_AFTER = 32 * MIB


class QueueCompactor(Compactor[Queue]):
    slack = 3 * _SNAPSHOT_AFTER  # or inserts would wait for every snapshot

    def __init__(self, restore: QueueRestore) -> None:
        super().__init__(restore)
        self._saved_bytes = restore.saved_bytes  # the queue's, at the last snapshot

    def _journal_is_long(self) -> bool:
        return self._saved_bytes + self._weight > 2 * self.table.bytes + _SNAPSHOT_AFTER

    def _writer(self) -> QueueSnapshot:
        self._saved_bytes = self.table.bytes
        return QueueSnapshot(self.directory, self.table, self.journal.generation)


class QueueLog(DiskLog[Queue]):
    when_full = "inserts and acks are refused. Takes go on"

    def __init__(self, restore: QueueRestore, fsync: Fsync) -> None:
        super().__init__(QueueCompactor(restore), fsync)

    async def confirm(self) -> None:
        self._compactor.check()  # again, since the change may have made the queue smaller
        await super().confirm()
