"""What a served table asks of its storage."""

import abc
import contextlib
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import read_schema
from replay_common.wire.versions import refuse_unknown_fields
from replay_server.core.records import Buffers, Code, Encoded


class Stored(Protocol):
    """What storage knows of every kind of table."""

    spec: TableSpec
    shard: int
    epoch: int
    max_bytes: int

    @property
    def size(self) -> int: ...

    @property
    def bytes(self) -> int: ...


T = TypeVar("T", bound=Stored)


class Change(abc.ABC, Generic[T]):
    """A change of a table's state. A shard and a restore apply it with the same code."""

    code: ClassVar[Code]

    @abc.abstractmethod
    def encode(self, table: T) -> Buffers: ...

    @abc.abstractmethod
    def apply(self, table: T) -> None: ...

    def record(self, table: T) -> Encoded:
        return self.code, self.encode(table)


def stored_schema(buffer: memoryview) -> Schema:
    refuse_unknown_fields(message := pb.Schema.FromString(bytes(buffer)))
    try:
        return read_schema(message)
    except InvalidInputError as error:  # which a restore would take for a fault in the settings
        raise ValueError(error) from None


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

    def append(self, change: Change[Any]) -> None:
        """May raise DiskError, and then the change is not in the log."""

    def append_soon(self, change: Change[Any]) -> None:
        """Never raises. If the disk is full, the change goes in before any later one."""

    def append_counters(self) -> None:
        """Call this whenever the table's counters or ledger may have changed. It never raises."""

    async def keep_up(self) -> None:
        """Waits while the journal has outrun the snapshot that will replace it."""

    async def fetch(self, chunks: dict[int, Chunks]) -> None:
        """Reads the blobs of those that are filed. Await nothing between a draw and this."""

    async def confirm(self) -> None:
        """Waits until what was appended is as safe as `fsync` promises, or raises DiskError."""

    async def sync(self) -> None:
        """Waits until what was appended would survive a power cut, or raises DiskError."""

    @contextlib.asynccontextmanager
    async def between_snapshots(self) -> AsyncIterator[None]:
        """A snapshot reads the table as it goes, so what an admin does has to wait for its end."""
        yield

    async def free_room(self) -> None:
        """Call this after a clear, and `between_snapshots`. It never raises."""

    async def close(self) -> None:
        pass
