"""Checks what a learner says of the steps that it drew: new priorities, or new values of fields."""

from collections.abc import Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np

from replay_common.arrays import Array, as_array
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Branch, Nest, child_path
from replay_common.schema import Schema
from replay_common.settings import TableSpec

Rows = EllipsisType | Array  # some of a call's keys, along their first axis


def checked_keys(keys: Any, one_axis: bool) -> Array:
    given = as_array(keys, "keys")
    if (one_axis and given.ndim != 1) or (given.dtype.kind not in "iu" and given.size):
        raise InvalidInputError(
            f"keys: expected a batch's int64 keys{', along one axis' if one_axis else ''}; "
            f"got {given.dtype} of shape {given.shape}"
        )
    if given.dtype.itemsize < 8 and given.size:
        raise InvalidInputError(
            f"keys: expected int64, got {given.dtype}, which has cut them short "
            f"(as JAX does): keep the keys in NumPy"
        )
    return given.astype(np.int64)


def by_table(tables: Any, keys: Array) -> dict[str, Rows]:
    """The rows of each table, where `tables` is one name, or a name for each row."""
    if isinstance(tables, str):
        return {tables: ...}
    if isinstance(tables, list | tuple) and all(isinstance(name, str) for name in tables):
        tables = np.array(tables, str)
    if not isinstance(tables, np.ndarray):
        got = repr(tables)[:100]
    elif not tables.ndim or tables.shape != keys.shape[: tables.ndim]:
        got = f"names of shape {tables.shape}"
    else:
        names = tables.astype(str, copy=False)
        return {name: names == name for name in np.unique(names).tolist()}
    raise InvalidInputError(
        f"table: expected a name, or one for each row of keys of shape {keys.shape}, as a "
        f"mixture's batch.tables has; got {got}"
    )


def written_fields(
    spec: TableSpec, schema: Schema, data: Any, lead: tuple[int, ...]
) -> dict[int, Array]:
    """By their numbers. They may share the memory of `data`."""
    root = schema.parts.get("item") or Branch(
        "data", "dict", tuple(schema.parts), tuple(schema.parts.values())
    )
    found = {}
    for field, value in _given(root, data):
        spec.check_mutable(field)
        found[schema.fields.index(field)] = field.conform(value, lead)
    if not found:
        raise InvalidInputError(f"data has none of the mutable fields, {list(spec.mutable)}")
    return found


def _given(nest: Nest, value: Any) -> Iterator[tuple[Field, Any]]:
    """A dict may leave keys out, and a tuple or list may have None, as `fields=` gives them."""
    if isinstance(nest, Field):
        yield nest, value
    elif nest.kind != "dict":
        for child, part in zip(nest.children, nest.split(value), strict=True):
            if part is not None:
                yield from _given(child, part)
    elif not isinstance(value, Mapping):
        raise InvalidInputError(
            f"{nest.path}: expected a dict with some of the keys {list(nest.keys)}, "
            f"got {type(value).__name__}"
        )
    else:
        children = dict(zip(nest.keys, nest.children, strict=True))
        for key, part in value.items():
            if key not in children:
                raise InvalidInputError(
                    f"{child_path(nest.path, key)} is not in the table, which has {list(nest.keys)}"
                )
            yield from _given(children[key], part)
