"""A queue's groups in columns: the one form in which they travel, and are saved."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, Rows, as_objects, sizes_of
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.settings import TableSpec

# About what a shard needs, beside the data, for a group, and for each of its fields and blobs.
GROUP_OVERHEAD, PART_OVERHEAD = 208, 56
_EACH_GROUP = ("sizes", "versions", "priorities", "keys", "deliveries")


@dataclass
class Groups:
    schema: Schema
    sizes: Array  # rows in each group
    # By the numbers of the fields that are there: their rows end to end. A field that varies or is
    # compressed is an object array with a blob for each row, so no two groups share any memory.
    columns: dict[int, Array]
    versions: Array
    priorities: Array
    keys: Array | None = None  # these two only from a shard
    deliveries: Array | None = None

    @classmethod
    def of(cls, schema: Schema, spec: TableSpec, rows: Sequence[Rows], sizes: Array) -> Self:
        """From each field's rows, which it copies. Versions and priorities are 0."""
        columns = dict(enumerate(map(functools.partial(_column, spec), schema.fields, rows)))
        return cls(schema, sizes, columns, np.zeros(len(sizes), np.int64), np.zeros(len(sizes)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(
            parts[0].schema,
            np.concatenate([part.sizes for part in parts]),
            {n: np.concatenate([part.columns[n] for part in parts]) for n in parts[0].columns},
            np.concatenate([part.versions for part in parts]),
            np.concatenate([part.priorities for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def edges(self) -> Array:
        """The row at which each group starts, and then the number of rows."""
        edges = np.zeros(len(self) + 1, np.int64)
        np.cumsum(self.sizes, out=edges[1:])
        return edges

    @property
    def rows(self) -> int:
        return int(self.edges[-1])

    @functools.cached_property
    def bytes(self) -> Array:
        """What each group takes on a shard."""
        row_bytes = np.zeros(self.rows + 1, np.int64)
        for column in self.columns.values():
            is_blobs = column.dtype == object
            row_bytes[1:] += sizes_of(column) + PART_OVERHEAD if is_blobs else column.shape[1]
        before = np.cumsum(row_bytes)[self.edges]
        return before[1:] - before[:-1] + (GROUP_OVERHEAD + PART_OVERHEAD * len(self.columns))

    def select(self, chosen: slice | Array) -> Self:
        """Some consecutive groups, or those for which a mask is true."""
        if isinstance(chosen, slice):
            start, stop, _ = chosen.indices(len(self))
            if stop - start == len(self):
                return self
            rows: slice | Array = slice(self.edges[start], self.edges[stop])
        else:
            rows = np.repeat(chosen, self.sizes)
        arrays = {name: getattr(self, name) for name in _EACH_GROUP}
        return dataclasses.replace(
            self,
            columns={number: column[rows] for number, column in self.columns.items()},
            **{name: array[chosen] for name, array in arrays.items() if array is not None},
        )

    def decoded(self) -> list[Any]:
        """Each field that is there, as users get it, in memory of its own."""
        return [_decoded(self.schema.fields[n], column) for n, column in self.columns.items()]

    def check_room(self, spec: TableSpec, max_bytes: int) -> None:
        """Refuses groups that the queue could not hold even if it were empty."""
        if not self.sizes.all():
            raise InvalidInputError("a group needs at least one row")
        check_group(spec, max_bytes, int(self.sizes.max()), int(self.bytes.max()))


def check_group(spec: TableSpec, max_bytes: int, rows: int, size: int) -> None:
    limits.within("bytes in one group", size, limits.MAX_GROUP_BYTES)
    if rows > spec.capacity or size > max_bytes:
        raise InvalidInputError(
            f"a group of {rows:,} rows and {size:,} bytes can never fit in queue {spec.name!r}, "
            f"whose capacity is {spec.capacity:,} rows and whose max_bytes is {max_bytes:,}"
        )


def has_blobs(field: Field, spec: TableSpec) -> bool:
    return field.varies or spec.codec(field).rows_per_chunk > 0


def check_request(schema: Schema, spec: TableSpec, rows: int, what: str) -> None:
    """Refuses rows that must travel together, and are too many for one request."""
    blobs = rows * sum(has_blobs(field, spec) for field in schema.fields)
    limits.within(f"rows in {what}", rows, limits.MAX_REQUEST_STEPS)
    limits.within(f"bytes in {what}", rows * schema.row_bytes, limits.MAX_GROUP_BYTES)
    limits.within(f"large or varying values in {what}", blobs, limits.MAX_REQUEST_BLOBS)


def as_chunks(blobs: Array) -> Chunks:
    return Chunks(blobs.tolist(), np.ones(len(blobs), np.int64))


def _column(spec: TableSpec, field: Field, rows: Rows) -> Array:
    if field.varies:
        return rows.reshape(-1)
    chunks = spec.codec(field).pack(rows, np.ones(len(rows), np.int64))
    return rows.copy() if chunks is None else as_objects(chunks.blobs)


def _decoded(field: Field, column: Array) -> Any:
    if column.dtype == object and not field.varies:
        [column] = field.unpack(as_chunks(column), [np.arange(1, len(column) + 1)])
    elif not column.flags.writeable:
        column = column.copy()
    return field.decode(column, (len(column),))
