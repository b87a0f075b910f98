"""What a table asks of its storage."""

from collections.abc import Collection

from replay_client import ReplayError
from replay_client.data.arrays import Array
from replay_server.core.episodes import Name


class DiskError(ReplayError):
    """The journal can't be written, most likely because the disk is full."""


class Disk:
    """The storage of a table without a data directory, which keeps nothing.

    A change is recorded before it is applied, and confirmed before it is answered.
    """

    trouble = ""
    """Why changes are not reaching the disk, while they are not."""

    def record_schema(self) -> None:
        """The table has just got one."""

    def record_insert(self, writer: int, refused: Collection[Name], now: float, raw: bytes) -> None:
        """Raises DiskError, and then the insert must not be applied."""

    def record_dismissal(self, writer: int, now: float) -> bool:
        """Whether it may be applied."""
        return True

    def record_updates(self, keys: Array, priorities: Array) -> None:
        """Never raises, so that learners go on when the disk is full."""

    def record_counters(self) -> None:
        """Call this after a change. It never raises."""

    def record_ledger(self) -> None:
        """Call this after news of other shards, which a restart may find down. Never raises."""

    async def keep_up(self) -> None:
        """Waits while the journal has outrun the snapshot that will replace it."""

    async def confirm(self) -> None:
        """Waits until what was recorded is as safe as `fsync` promises."""
