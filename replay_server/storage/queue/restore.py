"""Restores a queue: its snapshot, then its journals.

A salvage skips each change that depends on a record that is lost. So groups may be at an earlier
stage than they had reached, but none has another's rows.
"""

from pathlib import Path

from replay_common.errors import LeaseLostError
from replay_server.core.queue.queue import Queue
from replay_server.core.records import NUMBER, Code
from replay_server.storage import layout
from replay_server.storage.files import StoredRecord
from replay_server.storage.queue import snapshot
from replay_server.storage.queue.changes import CHANGES
from replay_server.storage.queue.snapshot import QueueState
from replay_server.storage.restore import Restore

_LOADERS = {Code.GROUPS: snapshot.load_groups, Code.QUEUE_SENDERS: snapshot.load_senders}


class QueueRestore(Restore[Queue, QueueState]):
    def __init__(self, directory: Path, queue: Queue, salvage: bool) -> None:
        super().__init__(directory, queue, salvage, QueueState, snapshot.fixed_settings(queue))
        self.saved_bytes = 0  # of the snapshot's groups

    def _read(self) -> None:
        if (path := self.directory / layout.SNAPSHOT).exists():
            # Even if its state is lost, its groups need not be.
            for record in self._whole_file(path):
                self._apply(path, record)
        if self.state is not None:
            snapshot.load_state(self.table, self.state)
        self.saved_bytes = self.table.bytes
        self._read_journals()

    def _load(self, record: StoredRecord) -> None:
        queue = self.table
        if record.code in _LOADERS:
            return _LOADERS[record.code](queue, record.buffers)
        [number] = NUMBER.unpack(record.buffers[0])
        if self.state is not None and number < self.state.changes:
            return
        if number >= layout.MAX_COUNT:
            raise ValueError("a count is out of range")
        change = CHANGES[record.code].decode(record.buffers, queue)
        queue.changes = number
        try:
            change.apply(queue)
        except (LookupError, LeaseLostError) as error:
            if not self.damaged:
                raise ValueError(error) from None
