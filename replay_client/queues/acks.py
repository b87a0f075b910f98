"""Checks the arguments of an ack, and puts its data in columns."""

from typing import Any

import numpy as np

from replay_client.writing.bulk import stacked
from replay_common import limits
from replay_common.arrays import Array, as_array, as_rows
from replay_common.errors import InvalidInputError
from replay_common.groups import Groups, check_request
from replay_common.nests import count_rows, flatten
from replay_common.schema import Schema
from replay_common.settings import TableSpec


def checked_keep(keep: Any, groups: int) -> Array:
    array = _one_for_each("keep", keep, groups)
    if array.dtype != bool:
        raise InvalidInputError(f"keep: expected a bool for each group, got {array.dtype}")
    return array


def checked_sizes(sizes: Any, groups: int) -> Array:
    array = _one_for_each("sizes", sizes, groups)
    if array.dtype.kind not in "iu" or array.min() < 0:
        raise InvalidInputError("sizes must be whole numbers, at least 0")
    limits.within("sizes: rows in a group", int(array.max()), limits.MAX_REQUEST_STEPS)
    return array.astype(np.int64)


def in_columns(
    data: Any, sizes: Array, replace: bool, spec: TableSpec, fixed: Schema | None
) -> Groups:
    """Fields that the next stage has `fixed` are cast to its types, where nothing is lost."""
    known, wanted = fixed.fields if fixed else (), int(sizes.sum())
    if not fixed:
        data = stacked(data, "item", wanted, spec.field_types)
    schema = Schema({"item": spec.field_types.infer(data, "item", batched=True, known=known)})
    rows = count_rows(schema.parts["item"], data)
    if rows != wanted and replace:
        raise InvalidInputError(f"sizes add up to {wanted:,}, but the data has {rows:,} rows")
    if rows != wanted:
        raise InvalidInputError(
            f"the lease's {len(sizes):,} groups have {wanted:,} rows, but the data has {rows:,}. "
            f"It must cover every group, dropped ones too. To replace the rows, give sizes="
        )
    check_request(schema, spec, len(sizes), rows, "one ack")
    arrays = flatten(schema.parts["item"], data, (rows,))
    groups = Groups.of(schema, spec, list(map(as_rows, arrays)), sizes)
    limits.within("bytes in one ack", int(groups.bytes.sum()), limits.MAX_GROUP_BYTES)
    return groups


def _one_for_each(name: str, values: Any, groups: int) -> Array:
    if (array := as_array(values, name)).shape != (groups,):
        raise InvalidInputError(
            f"{name}: expected one for each of {groups:,} groups, got shape {array.shape}"
        )
    return array
