"""Items and groups are copied at their calls, and built into columns many at a time."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_client.queues.schemas import Schemas
from replay_common.arrays import as_objects
from replay_common.chunks import pack_each
from replay_common.errors import InvalidInputError
from replay_common.fields import Copier
from replay_common.groups import (
    GROUP_OVERHEAD,
    PART_OVERHEAD,
    Groups,
    check_request,
    is_compressed,
)
from replay_common.limits import MAX_GROUP_BYTES
from replay_common.nests import count_rows
from replay_common.schema import Schema
from replay_common.settings import TableSpec


class ItemEntry(list[Any]):
    """A copy of each field, and then the rows, the priority and the version."""


class GroupEntry(ItemEntry):
    """The same, where each copy has a leading axis."""


class GroupBuilder:
    def __init__(self, schema: Schema, spec: TableSpec, schemas: Schemas) -> None:
        self._schema, self._spec, self._schemas = schema, spec, schemas
        self._nest = schema.parts["item"]
        self._copy_item = self._nest.copier()
        self._copier = functools.lru_cache(64)(self._new_copier)
        self._compressed = [is_compressed(field, spec) for field in schema.fields]
        parts = len(schema.fields) + sum(self._compressed)
        self._group_bytes = GROUP_OVERHEAD + PART_OVERHEAD * parts
        self._row_bytes = sum(PART_OVERHEAD if f.varies else f.row_bytes for f in schema.fields)

    def copy_item(self, item: Any, priority: float) -> tuple[ItemEntry, int]:
        """An entry, and the most bytes that it can take on the shard."""
        self._copy_item(item, entry := ItemEntry())
        size = self._group_bytes + self._row_bytes
        for number in self._schema.varying:
            size += len(entry[number])
        entry += 1, priority, 0
        self._check_room(entry, 1, size)
        return entry, size

    def copy_group(self, batch: Any, priority: float, version: int) -> tuple[GroupEntry, int, int]:
        """The same, with its rows before the bytes."""
        rows = count_rows(self._nest, batch)
        self._copier(rows)(batch, entry := GroupEntry())
        size = self._group_bytes + rows * self._row_bytes
        for number in self._schema.varying:
            size += sum(map(len, entry[number]))
        entry += rows, priority, version
        self._check_room(entry, rows, size)
        return entry, rows, size

    def _check_room(self, entry: ItemEntry, rows: int, size: int) -> None:
        if rows > self._spec.capacity or size > min(self._schemas.max_bytes, MAX_GROUP_BYTES):
            self._schemas.check_room(self.build([entry]))  # compressed, it may fit after all

    def _new_copier(self, rows: int) -> Copier:
        if not rows:
            raise InvalidInputError("a group needs at least one row")
        check_request(self._schema, self._spec, 1, rows, "one group")
        return self._nest.copier((rows,))

    def build(self, entries: Iterable[ItemEntry]) -> Groups:
        """From entries of one class."""
        *copies, sizes, priorities, versions = map(list, zip(*entries, strict=True))
        rows, columns = sum(sizes), {}
        for number, field in enumerate(self._schema.fields):
            if self._compressed[number]:
                columns[number] = as_objects(pack_each(copies[number]))
            else:
                column = field.rows(copies[number], rows)
                columns[number] = column.reshape(-1) if field.varies else column
        return Groups(
            self._schema,
            np.array(sizes, np.int64),
            columns,
            np.array(versions, np.int64),
            np.array(priorities),
        )
