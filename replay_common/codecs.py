"""Codecs: the forms in which a field's rows travel and are stored.

A codec gives each row a *cell* of fixed size. The cell is the row itself, or the row's number in
some chunks, counted from 1.
"""

import abc
import functools

import numpy as np

from replay_common import chunks
from replay_common.arrays import Array, Rows
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.unpacking import unpack
from replay_common.variable_fields import VariableField

_BEST_COMPRESSION = 64  # about the most by which real frames shrink
_MOST_REPEATS = 255  # a chunk's rows are counted in one byte


class Codec(abc.ABC):
    field: Field
    cell_bytes: int
    least_bytes: float  # that a row can be expected to take, with its share of a chunk
    rows_per_chunk: int  # that it takes to compress well; 0 if they are not compressed together

    @abc.abstractmethod
    def pack(self, rows: Rows, run_lengths: Array) -> Chunks | None:
        """The chunks to send in place of these rows, if any."""

    @abc.abstractmethod
    def receive(
        self, sent: Rows | Chunks, run_lengths: Array, trusted: bool
    ) -> tuple[Array, Chunks | None]:
        """The cells and chunks to store. Chunks are checked unless they are `trusted`."""


class Plain(Codec):
    def __init__(self, field: Field) -> None:
        self.field, self.rows_per_chunk = field, 0
        self.least_bytes = self.cell_bytes = field.row_bytes

    def pack(self, rows: Rows, run_lengths: Array) -> None:
        return None

    def receive(self, sent: Rows | Chunks, run_lengths: Array, trusted: bool) -> tuple[Array, None]:
        if isinstance(sent, Chunks):
            raise InvalidInputError(
                f"{self.field.path}: this field is not compressed: send it plain"
            )
        return sent, None


class Compressed(Codec):
    """No chunk holds rows of two runs, which a restore relies on."""

    def __init__(self, field: Field) -> None:
        self.field, self.rows_per_chunk = field, chunks.rows_per_chunk(field.row_bytes)
        self.cell_bytes = 8
        self.least_bytes = self.cell_bytes + field.row_bytes / _BEST_COMPRESSION

    def pack(self, rows: Rows, run_lengths: Array) -> Chunks:
        return chunks.pack(rows, run_lengths.tolist())

    def receive(
        self, sent: Rows | Chunks, run_lengths: Array, trusted: bool
    ) -> tuple[Array, Chunks]:
        field, run_ends = self.field, np.cumsum(run_lengths)
        cells = np.arange(1, run_ends[-1] + 1)
        if not isinstance(sent, Chunks):
            return cells, self.pack(sent, run_lengths)
        if (rows := sent.rows.sum()) != len(cells):
            raise InvalidInputError(f"{field.path}: expected {len(cells):,} rows, got {rows:,}")
        if not trusted:
            chunks.check(sent, field.row_bytes, field.path)
        ends = np.cumsum(sent.rows)
        if (ends[ends.searchsorted(run_ends)] != run_ends).any():
            sent = self.pack(unpack(sent, field.row_bytes, [cells])[0], run_lengths)
        return cells, sent


class Blobs(Codec):
    """For a field that varies in size. A chunk is one blob, for all the rows that repeat it."""

    field: VariableField

    def __init__(self, field: VariableField) -> None:
        self.field, self.rows_per_chunk = field, 0
        self.least_bytes = self.cell_bytes = 8

    def pack(self, rows: Array, run_lengths: Array) -> Chunks:
        blobs = rows.reshape(-1)
        is_first = np.arange(len(blobs)) % _MOST_REPEATS == 0
        is_first[1:] |= blobs[1:] != blobs[:-1]
        return Chunks(
            blobs[is_first].tolist(), np.diff(np.flatnonzero(is_first), append=len(blobs))
        )

    def receive(
        self, sent: Rows | Chunks, run_lengths: Array, trusted: bool
    ) -> tuple[Array, Chunks]:
        path, count = self.field.path, int(run_lengths.sum())
        assert isinstance(sent, Chunks)
        if (rows := sent.rows.sum()) != count or not sent.rows.all():
            raise InvalidInputError(
                f"{path}: expected {count:,} rows, at least one for each blob; got {rows:,}"
            )
        if not trusted:
            self.field.check_blobs(sent.blobs)
        cells = np.repeat(np.arange(1, len(sent.rows) + 1), sent.rows)
        return cells, Chunks(sent.blobs, np.ones_like(sent.rows))


@functools.lru_cache(maxsize=4096)
def codec_for(field: Field, compression: str) -> Codec:
    if isinstance(field, VariableField):
        return Blobs(field)
    large = field.row_bytes >= chunks.MIN_ROW_BYTES
    # A shard has to add rewards up, so it must be able to read them.
    return (Compressed if large and compression == "auto" and not field.is_reward else Plain)(field)
