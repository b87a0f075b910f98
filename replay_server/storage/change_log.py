"""What a served table asks of its storage."""

from replay_common.errors import ReplayError
from replay_server.storage.changes import Change


class DiskError(ReplayError):
    """The journal can't be written, most likely because the disk is full."""


class ChangeLog:
    """A change is appended before it is applied, and confirmed before it is answered.

    This class keeps nothing, as suits a table with no data directory. `DiskLog` keeps all.
    """

    @property
    def trouble(self) -> str:
        """Why changes are not reaching the disk, while they are not."""
        return ""

    def append(self, change: Change) -> None:
        """May raise DiskError, and then the change is not in the log."""

    def append_soon(self, change: Change) -> None:
        """Never raises. If the disk is full, the change goes in before any later one."""

    def append_counters(self) -> None:
        """Call this whenever the table's counters or ledger may have changed. It never raises."""

    async def keep_up(self) -> None:
        """Waits while the journal has outrun the snapshot that will replace it."""

    async def confirm(self) -> None:
        """Waits until what was appended is as safe as `fsync` promises, or raises DiskError."""
