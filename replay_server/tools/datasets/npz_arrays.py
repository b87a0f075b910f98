"""A field's arrays in a .npz file, written and read a block at a time.

A field of fixed size is one array. One that varies is two, as in Arrow: `values` has its rows end
to end, and `offsets` says where each starts, and then where the last one ends.
"""

import itertools
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy

from replay_common import limits
from replay_common.arrays import ITEM_SIZES, Array, as_objects
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.ragged import Ragged
from replay_common.variable_fields import RaggedField, VariableField
from replay_server.tools.datasets import layout
from replay_server.tools.datasets.dataset import parsing
from replay_server.tools.datasets.spool import BlobFile, Column, Stretch

BLOCK_BYTES = 8 * limits.MIB
_LEAST_ROW_BYTES = 8  # a priority's, so even an item of no bytes takes room
_OFFSETS = Field("offsets", "int64", ())


def pair_of(name: str) -> tuple[str, str]:
    """No other field's array can have these names, since nothing is nested in a field."""
    return f"{name}/values", f"{name}/offsets"


def block_rows(row_bytes: int) -> int:
    return max(BLOCK_BYTES // max(row_bytes, _LEAST_ROW_BYTES), 1)


def write_column(
    archive: zipfile.ZipFile,
    name: str,
    column: Column,
    rows: Callable[[], Iterable[Stretch]],
    advance: Callable[[int], None],
) -> None:
    """`rows` gives those to write, in order. `advance` is told of bytes written."""

    def write(name: str, field: Field, count: int, blocks: Iterable[Array]) -> None:
        dtype, shape = layout.stored_dtype(field).str, (count, *field.shape)
        with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            header = {"descr": dtype, "fortran_order": False, "shape": shape}
            npy.write_array_header_1_0(file, header)
            for block in blocks:
                file.write(block.tobytes())
                advance(len(block) * field.row_bytes)

    def blocks(column: Column, rows: Iterable[Stretch]) -> Iterator[Array]:
        return map(column.read, _grouped(rows, block_rows(column.field.row_bytes)))

    def offsets(column: BlobFile) -> Iterator[Array]:
        yield (ends := np.zeros(1, np.int64))
        for places in blocks(column.places, rows()):
            yield (ends := ends[-1] + np.cumsum(places[:, 1]))

    def entries(column: BlobFile) -> Iterator[Stretch]:
        return itertools.chain.from_iterable(map(column.joined, blocks(column.places, rows())))

    if not column.field.varies:
        return write(name, column.field, _total(rows()), blocks(column, rows()))
    assert isinstance(column, BlobFile)
    values, (values_name, offsets_name) = column.values, pair_of(name)
    write(values_name, values.field, _total(entries(column)), blocks(values, entries(column)))
    return write(offsets_name, _OFFSETS, _total(rows()) + 1, offsets(column))


def _total(rows: Iterable[Stretch]) -> int:
    return sum(length for _, length in rows)


def _grouped(rows: Iterable[Stretch], most: int) -> Iterator[list[Stretch]]:
    """Cut and gathered into groups of `most` rows."""
    group, room = [], most
    for start, length in rows:
        while length:
            taken = min(length, room)
            group.append((start, taken))
            start, length, room = start + taken, length - taken, room - taken
            if not room:
                yield group
                group, room = [], most
    if group:
        yield group


class Member:
    """An array in an archive, to be read from its first row to its last."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self._file = archive.open(entry)
        first_version = npy.read_magic(self._file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        self.shape, self._by_columns, self.dtype = read_header(self._file)
        self.has_strings = self.dtype.kind in "SU" and len(self.shape) == 1
        if self.dtype.name not in ITEM_SIZES and not self.has_strings:
            raise InvalidInputError(
                f"expected numbers or bools, or one string for each item, got dtype {self.dtype}"
            )
        if not self.shape:
            raise InvalidInputError("expected a row for each item, got a scalar")
        self.count, self.row_bytes = self.shape[0], self.dtype.itemsize * math.prod(self.shape[1:])
        self._data_start = self._file.tell()
        size = entry.file_size - self._data_start
        if min(self.shape) < 0 or size != self.count * self.row_bytes:
            raise ValueError(f"{size:,} bytes are no {self.dtype} array of shape {self.shape}")
        self._unread: Array | None = None

    def rewind(self) -> None:
        self._file.seek(self._data_start)
        self._unread = None

    def read(self, length: int) -> Array:
        if not self._by_columns:
            data = self._file.read(length * self.row_bytes)
            return np.ndarray((length, *self.shape[1:]), self.dtype, data)
        if self._unread is None:  # in Fortran order, each row is spread over all of it
            self._unread = np.ndarray(self.shape, self.dtype, self._file.read(), order="F")
        rows, self._unread = self._unread[:length], self._unread[length:]
        return rows


class ArrayReader:
    """A field's values, from an array with a row for each."""

    def __init__(self, field: Field, name: str, member: Member) -> None:
        self.field, self.name, self._member = field, name, member
        self.count, self.row_bytes = member.count, member.row_bytes

    def extra_bytes(self, length: int) -> Array | int:
        """What the next 1, 2, ... `length` rows take beyond `row_bytes` each."""
        return 0

    def read(self, length: int) -> Any:
        return layout.from_stored(self.field, self._member.read(length))

    def rewind(self) -> None:
        self._member.rewind()


class PairReader(ArrayReader):
    """From `values` and `offsets`."""

    field: VariableField

    def __init__(self, field: VariableField, name: str, values: Member, offsets: Member) -> None:
        if offsets.dtype.kind not in "iu" or len(offsets.shape) != 1 or not offsets.count:
            raise InvalidInputError(
                f"array {pair_of(name)[1]!r}: expected whole numbers, one more than there are "
                f"rows, got {offsets.dtype} of shape {offsets.shape}"
            )
        super().__init__(field, name, offsets)
        self.count -= 1
        self._values, self._entry = values, layout.entry_of(field)
        self.rewind()

    def rewind(self) -> None:
        super().rewind()
        self._values.rewind()
        self._ahead, self._offsets_read = np.zeros(0, np.int64), 0

    def _offsets(self, length: int) -> Array:
        """Around the next `length` rows."""
        if (missing := length + 1 - len(self._ahead)) > 0:
            ahead = np.append(self._ahead, self._member.read(missing).astype(np.int64))
            is_first, total = not self._offsets_read, self._values.count
            self._ahead, self._offsets_read = ahead, self._offsets_read + missing
            in_order = (ahead[:-1] <= ahead[1:]).all() and ahead[-1] <= total
            ends_short = self._offsets_read > self.count and ahead[-1] < total
            if not in_order or ends_short or (is_first and ahead[0]):
                raise InvalidInputError(
                    f"{self.field.path}: the lengths don't add up: {pair_of(self.name)[1]!r} must "
                    f"start at 0, never fall, and end at {total:,}, the number of values"
                )
        return self._ahead[: length + 1]

    def extra_bytes(self, length: int) -> Array:
        offsets = self._offsets(length)
        sizes: Array = (offsets[1:] - offsets[0]) * self._values.row_bytes
        return sizes

    def read(self, length: int) -> Any:
        lengths = np.diff(self._offsets(length))
        self._ahead = self._ahead[length:]
        largest = int(lengths.max()) * self._values.row_bytes
        limits.within(f"{self.field.path}: bytes in a value", largest, limits.MAX_ITEM_BYTES)
        values = layout.from_stored(self._entry, self._values.read(int(lengths.sum())))
        if isinstance(self.field, RaggedField):
            return Ragged.from_lengths(values, lengths)
        blobs = layout.split(values.tobytes(), lengths)
        self.field.check_blobs(blobs)
        return self.field.decode(as_objects(blobs), (length,))


def block_lengths(readers: list[ArrayReader]) -> Iterator[int]:
    """How many rows to read next. They must be read before the next is asked for."""
    left = readers[0].count
    while left:
        yield (length := block_length(readers, left))
        left -= length


def block_length(readers: list[ArrayReader], most: int) -> int:
    row_bytes = sum(reader.row_bytes for reader in readers)
    most = min(block_rows(row_bytes), most)
    sizes = sum((each.extra_bytes(most) for each in readers), np.arange(1, most + 1) * row_bytes)
    return max(int(np.searchsorted(sizes, BLOCK_BYTES, "right")), 1)


def rehearse(reader: ArrayReader) -> None:
    """Reads it through, so that a bad value is found before any is sent."""
    with parsing(f"array {reader.name!r}"):
        for length in block_lengths([reader]):
            reader.read(length)
        reader.rewind()
