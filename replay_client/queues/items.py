"""Single items are copied at their calls, and built into columns many at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_common.groups import GROUP_OVERHEAD, PART_OVERHEAD, Groups, check_group, has_blobs
from replay_common.schema import Schema
from replay_common.settings import TableSpec


class ItemBuilder:
    def __init__(self, schema: Schema, spec: TableSpec, max_bytes: int) -> None:
        self._schema, self._spec, self._max_bytes = schema, spec, max_bytes
        self._copy = schema.parts["item"].copier()
        blobs = sum(has_blobs(field, spec) for field in schema.fields)
        parts = len(schema.fields) + blobs
        self._least_bytes = (
            GROUP_OVERHEAD
            + PART_OVERHEAD * parts
            + sum(field.row_bytes for field in schema.fields if not field.varies)
        )

    def copy(self, item: Any, priority: float) -> tuple[list[Any], int]:
        """An entry, and the most bytes that it can take on the shard."""
        entry: list[Any] = []
        self._copy(item, entry)
        size = self._least_bytes
        for number in self._schema.varying:
            size += len(entry[number])
        check_group(self._spec, self._max_bytes, 1, size)
        entry.append(priority)
        return entry, size

    def build(self, entries: Iterable[list[Any]]) -> Groups:
        *copies, priorities = map(list, zip(*entries, strict=True))
        count, fields = len(priorities), self._schema.fields
        rows = [field.rows(each, count) for field, each in zip(fields, copies, strict=True)]
        groups = Groups.of(self._schema, self._spec, rows, np.ones(count, np.int64))
        groups.priorities = np.array(priorities)
        return groups
