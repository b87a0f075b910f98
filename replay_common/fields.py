"""A field: one leaf of a table's values, and the way between a user's value and its bytes."""

import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from replay_common.arrays import ITEM_SIZES, RAGGED_ADVICE, Array, Rows, as_array, cast, dtype_named
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.unpacking import unpack

Copies = list[Any]  # one for each field of a value: mostly its bytes. Only the field looks inside.
Copier = Callable[[Any, Copies], None]  # checks a value, and appends its copies

_STRUCT_CODES = {np.dtype(code).name: code for code in "?bhiqBHIQfd"}


def is_reward(path: str) -> bool:
    """Rewards are always plain float32, since shards add them up."""
    return path.startswith("reward")


@dataclass(frozen=True)
class Field:
    """Numbers or bools of one shape. `lead` is the axes that a value has before that shape."""

    path: str  # as a user would index it, such as obs['camera']
    dtype: str
    shape: tuple[int, ...]

    varies: ClassVar[bool] = False  # in size, from value to value

    @property
    def row_bytes(self) -> int:
        """Of a value as the user has it, as far as that is known beforehand."""
        return self._row_bytes

    @functools.cached_property
    def _row_bytes(self) -> int:
        return ITEM_SIZES[self.dtype] * math.prod(self.shape)

    @property
    def is_reward(self) -> bool:
        return is_reward(self.path)

    def is_like(self, other: "Field") -> bool:
        """Whether the other's rows can be decoded as this one's."""
        return (type(self), self.dtype, self.shape) == (type(other), other.dtype, other.shape)

    def count_rows(self, value: Any) -> int:
        """The length of a value's leading axis."""
        if not (shape := as_array(value, self.path).shape):
            raise InvalidInputError(f"{self.path}: expected a leading axis, got a scalar")
        return int(shape[0])

    def conform(self, value: Any, lead: tuple[int, ...] = ()) -> Array:
        """`value` as an array of this field's dtype, if it has the right shape."""
        dtype = dtype_named(self.dtype)
        if type(value) is np.ndarray and value.dtype is dtype and value.shape == lead + self.shape:
            return value
        if isinstance(value, Mapping):
            raise InvalidInputError(f"{self.path}: expected an array, got a dict")
        array = as_array(value, self.path)
        if array.shape != lead + self.shape:
            axis = f" (a leading axis of {lead[0]}, then {self.shape})" if lead else ""
            got = array.shape[len(lead) :]
            only_length = (
                got != self.shape and len(got) == len(self.shape) and got[1:] == self.shape[1:]
            )
            raise InvalidInputError(
                f"{self.path}: expected shape {lead + self.shape}{axis}, got {array.shape}"
                + (f". {RAGGED_ADVICE}" if only_length and not self.varies else "")
            )
        if self.is_reward and array.dtype.kind in "biu":
            return array.astype(np.float32)  # promised, even where it rounds
        return cast(array, dtype, self.path)

    def copier(self, lead: tuple[int, ...] = ()) -> Copier:
        """Accepts and refuses exactly what `conform` does, with short cuts for the usual types."""
        dtype, shape, ndarray = dtype_named(self.dtype), lead + self.shape, np.ndarray

        def copy(value: Any, row: list[Any]) -> None:
            if type(value) is not ndarray or value.dtype != dtype or value.shape != shape:
                value = self.conform(value, lead)
            row.append(value.tobytes())

        return self._scalar_copier(copy) if not lead and self.struct_types else copy

    @property
    def struct_code(self) -> str:
        """For a value of one of the `struct_types`."""
        return _STRUCT_CODES[self.dtype] if self.struct_types else f"{self.row_bytes}s"

    @property
    def struct_types(self) -> set[type]:
        """Of scalars that `struct` packs as `conform` casts them, unless it raises or for a NaN."""
        if self.shape or self.dtype not in _STRUCT_CODES:
            return set()
        dtype = dtype_named(self.dtype)
        types: set[type] = {dtype.type, bool}
        if dtype.kind == "f":
            types |= {float, np.float32, np.float64}
            if self.is_reward:
                types |= {np.int32, np.int64}
        elif dtype.kind != "b":
            types |= {int, np.int32, np.int64}
        return types

    def _scalar_copier(self, copy_any: Copier) -> Copier:
        as_bytes, quick = struct.Struct(f"<{self.struct_code}").pack, self.struct_types

        def copy(value: Any, row: list[Any]) -> None:
            if type(value) in quick and value == value:  # struct could change a NaN's bits
                try:
                    return row.append(as_bytes(value))
                except (struct.error, OverflowError):
                    pass
            return copy_any(value, row)

        return copy

    def rows(self, copies: list[Any], count: int) -> Rows:
        """What copiers gave for `count` values, as rows."""
        return np.frombuffer(b"".join(copies), np.uint8).reshape(count, self.row_bytes)

    def copy_of(self, rows: Rows) -> Any:
        """The reverse, as one copy with a leading axis."""
        return rows.tobytes()

    def padding(self, count: int) -> Rows:
        return np.zeros((count, self.row_bytes), np.uint8)

    def unpack(self, chunks: Chunks, wanted: Sequence[Array]) -> list[Rows]:
        """The rows that each array of `wanted` numbers, from 1. 0 is padding."""
        return unpack(chunks, self.row_bytes, wanted)

    def decoded_bytes(self, chunks: Chunks, wanted: Array) -> int:
        """What those rows will take beyond `row_bytes` each."""
        return 0

    def decode(self, rows: Rows | bytes, lead: tuple[int, ...]) -> Any:
        """Rows as the user gets them. The result may share their memory."""
        return np.ndarray(lead + self.shape, dtype_named(self.dtype), rows)

    def decode_all(self, outputs: list[Rows], lead: tuple[int, ...]) -> list[Any]:
        """The same for outputs that may have values in common, as `obs` and `next_obs` do."""
        return [self.decode(rows, lead) for rows in outputs]

    def only(self, values: Any) -> Any:
        """The one value along a leading axis of 1."""
        return values[0, ...].copy()

    def __str__(self) -> str:
        return f"{self.path} {self.dtype} {self.shape}"
