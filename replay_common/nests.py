"""Nests: how a value's fields are arranged in dicts, tuples and lists."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import RAGGED_ADVICE, Array, as_array, name_of
from replay_common.errors import InvalidInputError
from replay_common.fields import Copier, Field, is_reward

Key = str | int

_SURROGATE = re.compile("[\ud800-\udfff]")  # as os.listdir gives for a name that is not UTF-8


@dataclass(frozen=True)
class Branch:
    """A dict, tuple or list."""

    path: str
    kind: str  # "dict", "tuple" or "list"
    keys: tuple[Key, ...]  # a dict's keys or a named tuple's fields; otherwise none
    children: tuple["Nest", ...]
    type_name: str = ""

    def split(self, value: Any) -> Any:
        """The values of this branch's children, in their order."""
        if self.kind == "dict":
            if isinstance(value, Mapping) and value.keys() == self._key_set:
                return [value[key] for key in self.keys]
            came = f"keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            raise InvalidInputError(
                f"{self.path}: expected a dict with keys {list(self.keys)}, got {came}"
            )
        if not isinstance(value, tuple | list) or len(value) != len(self.children):
            size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
            size += f". {RAGGED_ADVICE}" if size and self.kind == "list" else ""
            raise InvalidInputError(
                f"{self.path}: expected a {self.kind} of {len(self.children)}, "
                f"got {type(value).__name__}{size}"
            )
        names = getattr(value, "_fields", self.keys)
        if self.keys and names != self.keys:
            raise InvalidInputError(f"{self.path}: expected the fields {self.keys}, got {names}")
        return value

    def join(self, values: list[Any]) -> Any:
        if self.kind == "dict":
            return dict(zip(self.keys, values, strict=True))
        if self.type_name:
            return _named_tuple(self.type_name, self.keys)(*values)
        return tuple(values) if self.kind == "tuple" else values

    def copier(self, lead: tuple[int, ...] = ()) -> Copier:
        children, split = [child.copier(lead) for child in self.children], self.split

        def copy(value: Any, row: list[Any]) -> None:
            for child, part in zip(children, split(value), strict=True):
                child(part, row)

        return copy

    @functools.cached_property
    def _key_set(self) -> frozenset[Key]:
        return frozenset(self.keys)


Nest = Field | Branch


@functools.cache
def _named_tuple(name: str, keys: tuple[str, ...]) -> Any:
    # No module holds this class, so pickle needs to be told how to make it again.
    methods = {"__slots__": (), "__reduce__": lambda self: (_remade, (name, keys, tuple(self)))}
    return type(name, (collections.namedtuple(name, keys, rename=True),), methods)


def _remade(name: str, keys: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _named_tuple(name, keys)(*values)


def infer(
    value: Any,
    path: str,
    batched: bool = False,
    most: int = limits.MAX_FIELDS,
    special: Callable[[Any, str, bool], Field | None] = lambda value, path, batched: None,
    depth: int = 0,
) -> Nest:
    """The nest of a first value. If `batched`, each leaf's first axis is not part of it.

    `special` may give the field for a value. Otherwise it is a container, or has a fixed size.
    """
    limits.within(f"{path}: levels of nesting", depth, limits.MAX_NESTING)
    keys: tuple[Key, ...] = ()
    if field := special(value, path, batched):
        return field
    if isinstance(value, Mapping):
        kind, keys, values = "dict", tuple(_key(key, path) for key in value), list(value.values())
    elif isinstance(value, tuple | list) and not (batched and _all_scalars(value)):
        kind, values = "tuple" if isinstance(value, tuple) else "list", list(value)
        keys = getattr(value, "_fields", ())
    else:
        return fixed_field(value, path, batched)
    limits.within(f"{path}: fields (np.asarray makes a list one)", len(values), most)
    children = tuple(
        infer(child, child_path(path, key), batched, most, special, depth + 1)
        for key, child in zip(keys or range(len(values)), values, strict=True)
    )
    type_name = type(value).__name__ if kind == "tuple" and keys else ""
    return Branch(path, kind, keys, children, type_name)


def fixed_field(value: Any, path: str, batched: bool) -> Field:
    array = as_array(value, path)
    if batched and not array.ndim:
        raise InvalidInputError(f"{path}: expected a leading axis, got a scalar")
    dtype = "float32" if is_reward(path) else name_of(array.dtype)
    return Field(path, dtype, array.shape[batched:])


def child_path(path: str, key: Key) -> str:
    return f"{path}[{key!r}]"


def _all_scalars(values: Any) -> bool:
    """In a batch such a list can only be the leading axis, since no scalar has one."""
    return len(values) > 0 and all(
        isinstance(v, int | float | complex | np.generic | None) for v in values
    )


def _key(key: object, path: str) -> Key:
    if isinstance(key, str):
        limits.within(f"{path}: characters in a key", len(key), limits.MAX_NAME_LENGTH)
        if _SURROGATE.search(key):
            raise InvalidInputError(
                f"{path}: the key {key!r} has a lone surrogate, so it is no text"
            )
        return str.__str__(key)
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and abs(int(key)) < 2**63:
        return int(key)
    raise InvalidInputError(f"{path}: dict keys must be strings or integers; got {key!r}")


def fields_of(nest: Nest) -> Iterator[Field]:
    if isinstance(nest, Field):
        yield nest
    else:
        for child in nest.children:
            yield from fields_of(child)


def leaves(nest: Nest, value: Any) -> Iterator[tuple[Field, Any]]:
    if isinstance(nest, Field):
        yield nest, value
    else:
        for child, part in zip(nest.children, nest.split(value), strict=True):
            yield from leaves(child, part)


def count_rows(nest: Nest, batch: Any) -> int:
    paths: dict[int, str] = {}  # by their number of rows
    for field, leaf in leaves(nest, batch):
        paths.setdefault(field.count_rows(leaf), field.path)
    if len(paths) > 1:
        rows = ", ".join(f"{path} has {count:,}" for count, path in paths.items())
        advice = f". Each entry of a list is a field: stack rows. {RAGGED_ADVICE}"
        raise InvalidInputError(
            f"every field of a batch needs the same number of rows: {rows}"
            + (advice if _has_list(nest) else "")
        )
    return next(iter(paths))


def _has_list(nest: Nest) -> bool:
    return isinstance(nest, Branch) and (nest.kind == "list" or any(map(_has_list, nest.children)))


def flatten(nest: Nest, value: Any, lead: tuple[int, ...] = ()) -> list[Array]:
    return [field.conform(leaf, lead) for field, leaf in leaves(nest, value)]


def unflatten(nest: Nest, arrays: Iterator[Any]) -> Any:
    if isinstance(nest, Field):
        return next(arrays)
    return nest.join([unflatten(child, arrays) for child in nest.children])


class _Absent(Branch):
    def join(self, values: list[Any]) -> None:
        return None


def pruned(nest: Nest, keep: Iterator[bool]) -> Nest | None:
    """Without some fields. A dict loses their keys, and a tuple or list has None in their place."""
    if isinstance(nest, Field):
        return nest if next(keep) else None
    children = [pruned(child, keep) for child in nest.children]
    if not any(children):
        return None
    if nest.kind == "dict":
        keys = tuple(key for key, child in zip(nest.keys, children, strict=True) if child)
        return Branch(nest.path, "dict", keys, tuple(filter(None, children)))
    absent = _Absent(nest.path, "", (), ())
    return dataclasses.replace(nest, children=tuple(child or absent for child in children))


def check_sizes(fields: list[Field], what: str, most_fields: int, most_bytes: int) -> int:
    """Returns their bytes."""
    limits.within(f"fields in {what}", len(fields), most_fields)
    size = sum(field.row_bytes for field in fields)
    limits.within(f"bytes in {what}", size, most_bytes)
    for field in fields:
        limits.within(f"{field.path}: axes", len(field.shape), limits.MAX_AXES)
        longest = math.prod(filter(None, field.shape))  # bounded even beside an empty axis
        limits.within(f"{field.path}: elements", longest, most_bytes)
    return size
