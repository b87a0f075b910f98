"""A queue's groups in columns: the one form in which they travel, and are saved."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, Rows, as_objects, sizes_of
from replay_common.chunks import pack_each
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.unpacking import unpack_each

# About what a shard needs, beside the data, for a group, and for each of its fields and blobs.
GROUP_OVERHEAD, PART_OVERHEAD = 208, 56
_EACH_GROUP = ("sizes", "versions", "priorities", "keys", "deliveries")


@dataclass
class Groups:
    schema: Schema
    sizes: Array  # rows in each group
    # By the numbers of the fields that are there: their rows end to end. Or an object array, with a
    # blob for each row of a field that varies, and for each group of one that is compressed.
    columns: dict[int, Array]
    versions: Array
    priorities: Array
    keys: Array | None = None  # these two only from a shard
    deliveries: Array | None = None

    @classmethod
    def of(cls, schema: Schema, spec: TableSpec, rows: Sequence[Rows], sizes: Array) -> Self:
        """From each field's rows, which it copies. Versions and priorities are 0."""
        column = functools.partial(column_of, spec, sizes)
        columns = dict(enumerate(map(column, schema.fields, rows)))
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
        fields, row_bytes = self.schema.fields, 0
        sizes = np.full(len(self), GROUP_OVERHEAD + PART_OVERHEAD * len(self.columns))
        for number, column in self.columns.items():
            if column.dtype != object:
                row_bytes += column.shape[1]
            elif fields[number].varies:
                before = np.append(0, np.cumsum(sizes_of(column) + PART_OVERHEAD))[self.edges]
                sizes += before[1:] - before[:-1]
            else:
                sizes += sizes_of(column) + PART_OVERHEAD
        total: Array = sizes + self.sizes * row_bytes
        return total

    def is_by_group(self, number: int) -> bool:
        """Whether this column has an entry for each group, and not for each row."""
        return self.columns[number].dtype == object and not self.schema.fields[number].varies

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
            columns={
                n: each[chosen if self.is_by_group(n) else rows] for n, each in self.columns.items()
            },
            **{name: array[chosen] for name, array in arrays.items() if array is not None},
        )

    def decoded(self) -> list[Any]:
        """Each field that is there, as users get it, in memory of its own."""
        return list(map(self._decoded, self.columns))

    def unpacked(self, number: int) -> Array:
        """A field's rows, uncompressed."""
        column = self.columns[number]
        if self.is_by_group(number):
            return unpack_each(column.tolist(), self.sizes, self.schema.fields[number].row_bytes)
        return column

    def _decoded(self, number: int) -> Any:
        rows = self.unpacked(number)
        return self.schema.fields[number].decode(np.require(rows, requirements="W"), (len(rows),))

    def check_room(self, spec: TableSpec, max_bytes: int) -> None:
        """Refuses groups that the queue could not hold even if it were empty."""
        if not self.sizes.all():
            raise InvalidInputError("a group needs at least one row")
        rows, size = int(self.sizes.max()), int(self.bytes.max())
        limits.within("bytes in one group", size, limits.MAX_GROUP_BYTES)
        if rows > spec.capacity or size > max_bytes:
            raise InvalidInputError(
                f"a group of {rows:,} rows and {size:,} bytes can never fit in queue "
                f"{spec.name!r}, whose capacity is {spec.capacity:,} rows and whose max_bytes is "
                f"{max_bytes:,}"
            )


def is_compressed(field: Field, spec: TableSpec) -> bool:
    return spec.codec(field).rows_per_chunk > 0


def check_request(schema: Schema, spec: TableSpec, groups: int, rows: int, what: str) -> None:
    """Refuses rows that must travel together, and are too many for one request."""
    compressed = sum(is_compressed(field, spec) for field in schema.fields)
    blobs = rows * len(schema.varying) + groups * compressed
    limits.within(f"rows in {what}", max(rows, groups), limits.MAX_REQUEST_STEPS)
    limits.within(f"bytes in {what}", rows * schema.row_bytes, limits.MAX_GROUP_BYTES)
    limits.within(f"large or varying values in {what}", blobs, limits.MAX_REQUEST_BLOBS)


def column_of(spec: TableSpec, sizes: Array, field: Field, rows: Rows) -> Array:
    if field.varies:
        return rows.reshape(-1)
    if not is_compressed(field, spec):
        return rows.copy()
    return as_objects(pack_each(map(np.ndarray.tobytes, np.split(rows, np.cumsum(sizes[:-1])))))
