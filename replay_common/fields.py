"""A field: one leaf of a table's values, and the way between a user's value and its bytes."""

import functools
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common.arrays import ITEM_SIZES, Array, Rows, as_array, cast, dtype_named
from replay_common.errors import InvalidInputError

# Checks a value, and appends one bytes object for each of its fields to a list.
Copier = Callable[[Any, list[Any]], None]

_STRUCT_CODES = {np.dtype(code).name: code for code in "?bhiqBHIQfd"}


@dataclass(frozen=True)
class Field:
    """Numbers or bools of one shape. `lead` is the axes that a value has before that shape."""

    path: str  # as a user would index it, such as obs['camera']
    dtype: str
    shape: tuple[int, ...]

    @functools.cached_property
    def row_bytes(self) -> int:
        return ITEM_SIZES[self.dtype] * math.prod(self.shape)

    @property
    def is_reward(self) -> bool:
        return self.path.startswith("reward")

    def conform(self, value: Any, lead: tuple[int, ...] = ()) -> Array:
        """`value` as an array of this field's dtype, if it has the right shape."""
        if isinstance(value, Mapping):
            raise InvalidInputError(f"{self.path}: expected an array, got a dict")
        array = as_array(value, self.path)
        if array.shape != lead + self.shape:
            axis = f" (a leading axis of {lead[0]}, then {self.shape})" if lead else ""
            raise InvalidInputError(
                f"{self.path}: expected shape {lead + self.shape}{axis}, got {array.shape}"
            )
        if self.is_reward and array.dtype.kind in "biu":
            return array.astype(np.float32)  # promised, even where it rounds
        return cast(array, dtype_named(self.dtype), self.path)

    def copier(self, lead: tuple[int, ...] = ()) -> Copier:
        """Accepts and refuses exactly what `conform` does, with short cuts for the usual types."""
        dtype, shape, ndarray = dtype_named(self.dtype), lead + self.shape, np.ndarray

        def copy(value: Any, row: list[Any]) -> None:
            if type(value) is not ndarray or value.dtype != dtype or value.shape != shape:
                value = self.conform(value, lead)
            row.append(value.tobytes())

        return self._scalar_copier(copy) if not shape and self.dtype in _STRUCT_CODES else copy

    def _scalar_copier(self, copy_any: Copier) -> Copier:
        dtype = dtype_named(self.dtype)
        as_bytes = struct.Struct("<" + _STRUCT_CODES[self.dtype]).pack
        quick: set[type] = {dtype.type, bool}  # struct raises if one of these would not survive
        if dtype.kind == "f":
            quick |= {float, np.float32, np.float64}
            if self.is_reward:
                quick |= {np.int32, np.int64}
        elif dtype.kind != "b":
            quick |= {int, np.int32, np.int64}

        def copy(value: Any, row: list[Any]) -> None:
            if type(value) in quick and value == value:  # struct could change a NaN's bits
                try:
                    return row.append(as_bytes(value))
                except (struct.error, OverflowError):
                    pass
            return copy_any(value, row)

        return copy

    def rows(self, copies: list[bytes], count: int) -> Rows:
        """What copiers gave for `count` values, as rows."""
        return np.frombuffer(b"".join(copies), np.uint8).reshape(count, self.row_bytes)

    def decode(self, rows: Rows | bytes, lead: tuple[int, ...]) -> Array:
        """Rows as the user gets them. The result shares their memory."""
        return np.ndarray(lead + self.shape, dtype_named(self.dtype), rows)
