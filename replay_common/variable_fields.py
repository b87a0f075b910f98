"""Fields whose values differ in size: text, bytes and ragged arrays.

Each value travels and is stored as one bytes object, its *blob*. A row is an object array that
holds just that. The empty blob is padding.
"""

import abc
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import (
    ITEM_SIZES,
    Array,
    as_array,
    as_objects,
    cast,
    dtype_named,
    sizes_of,
)
from replay_common.chunks import Chunks
from replay_common.errors import InvalidInputError
from replay_common.fields import Copier, Field
from replay_common.ragged import Ragged, is_bare

_DTYPE_AND_AXES = operator.attrgetter("dtype", "ndim")


class VariableField(Field, abc.ABC):
    varies = True

    @abc.abstractmethod
    def to_blob(self, value: Any) -> bytes: ...

    @abc.abstractmethod
    def check_blobs(self, blobs: list[bytes]) -> None:
        """On a shard, which trusts no client."""

    @property
    def row_bytes(self) -> int:
        return 0

    def count_rows(self, value: Any) -> int:
        is_sequence = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0
        if not is_sequence and not (isinstance(value, Ragged) and value.lengths.ndim == 1):
            raise InvalidInputError(
                f"{self.path}: expected a leading axis, as a list or an array, "
                f"got {type(value).__name__}"
            )
        return len(value)

    def conform(self, value: Any, lead: tuple[int, ...] = ()) -> Array:
        """An object array of blobs, shaped as `lead`."""
        if not lead:
            return as_objects([self.to_blob(value)]).reshape(())
        if (count := self.count_rows(value)) != lead[0]:
            raise InvalidInputError(
                f"{self.path}: expected a leading axis of {lead[0]}, got one of {count}"
            )
        return as_objects(self._to_blobs(value))

    def _to_blobs(self, values: Any) -> list[bytes]:
        return list(map(self.to_blob, values))

    def copier(self, lead: tuple[int, ...] = ()) -> Copier:
        if lead:
            return lambda value, row: row.append(self.conform(value, lead))
        return lambda value, row: row.append(self.to_blob(value))

    def rows(self, copies: list[Any], count: int) -> Array:
        if copies and not isinstance(copies[0], bytes):
            return np.concatenate(copies).reshape(count, 1)
        return as_objects(copies).reshape(count, 1)

    def copy_of(self, rows: Array) -> Array:
        return rows.reshape(-1)

    def padding(self, count: int) -> Array:
        return as_objects([b""] * count).reshape(count, 1)

    def unpack(self, chunks: Chunks, wanted: Sequence[Array]) -> list[Array]:
        blobs = as_objects([b"", *chunks.blobs])
        return [blobs[numbers[..., None]] for numbers in wanted]

    def only(self, values: Any) -> Any:
        return values[0]

    def _refuse(self, expected: str, value: Any) -> InvalidInputError:
        return InvalidInputError(f"{self.path}: expected {expected}, got {type(value).__name__}")


@dataclass(frozen=True)
class TextField(VariableField):
    """Its blobs are UTF-8."""

    dtype: str = "str"
    shape: tuple[int, ...] = ()

    def to_blob(self, value: Any) -> bytes:
        if not isinstance(text := unwrapped(value), str):
            raise self._refuse("text", text)
        try:
            return str.encode(text)
        except UnicodeEncodeError as error:
            raise InvalidInputError(
                f"{self.path}: character {error.start:,} is a lone surrogate, which UTF-8 can't "
                f"hold. Store such a value as bytes"
            ) from None

    def check_blobs(self, blobs: list[bytes]) -> None:
        try:
            for blob in itertools.filterfalse(bytes.isascii, blobs):
                blob.decode()
        except UnicodeDecodeError as error:
            raise InvalidInputError(f"{self.path}: the text is not UTF-8 ({error})") from None

    def decode(self, rows: Any, lead: tuple[int, ...]) -> Array:
        blobs = rows.reshape(-1).tolist()
        texts = {blob: blob.decode() for blob in set(blobs)}  # so that repeats share one string
        return as_objects(list(map(texts.__getitem__, blobs))).reshape(lead)

    def __str__(self) -> str:
        return f"{self.path} text"


@dataclass(frozen=True)
class BytesField(VariableField):
    dtype: str = "bytes"
    shape: tuple[int, ...] = ()

    def to_blob(self, value: Any) -> bytes:
        if not isinstance(data := unwrapped(value), bytes | bytearray):
            raise self._refuse("bytes", data)
        return data if type(data) is bytes else bytes(memoryview(data))

    def check_blobs(self, blobs: list[bytes]) -> None:
        pass

    def decode(self, rows: Any, lead: tuple[int, ...]) -> Array:
        values: Array = rows.reshape(lead)
        return values

    def __str__(self) -> str:
        return f"{self.path} bytes"


@dataclass(frozen=True)
class RaggedField(VariableField):
    """Arrays whose first axis varies. `shape` is their other axes, and a blob is their data."""

    def __post_init__(self) -> None:
        limits.within(f"{self.path}: bytes in an entry", self._entry_bytes, limits.MAX_ITEM_BYTES)
        if not self._entry_bytes:
            raise InvalidInputError(f"{self.path}: only the first axis of a ragged field may be 0")

    @property
    def _entry_bytes(self) -> int:
        return ITEM_SIZES[self.dtype] * math.prod(self.shape)

    def to_blob(self, value: Any) -> bytes:
        is_row = type(value) is np.ndarray and value.ndim and value.shape[1:] == self.shape
        if is_row and value.dtype == dtype_named(self.dtype):  # the usual case, so it comes first
            return np.ndarray.tobytes(value)
        if isinstance(value, Ragged):
            if math.prod(value.lengths.shape) != 1:
                raise InvalidInputError(f"{self.path}: expected one row, got {len(value):,}")
            value = value.values
        return b"" if is_bare(value) else self._entries(value).tobytes()

    def _to_blobs(self, values: Any) -> list[bytes]:
        if not isinstance(values, Ragged):
            if set(map(type, values)) == {np.ndarray} and not self.shape:
                forms = set(map(_DTYPE_AND_AXES, values))
                if forms == {(dtype_named(self.dtype), 1)}:  # as tokens come: no Python for each
                    return list(map(np.ndarray.tobytes, values))
            return super()._to_blobs(values)
        data = np.ascontiguousarray(self._entries(values.values)).reshape(-1).view(np.uint8).data
        edges = (as_array(values.offsets, self.path) * self._entry_bytes).tolist()
        if edges[0] != 0 or edges[-1] != len(data) or edges != sorted(edges):
            raise InvalidInputError(f"{self.path}: the Ragged's offsets don't fit its values")
        return list(map(bytes, map(data.__getitem__, map(slice, edges, edges[1:]))))

    def _entries(self, value: Any) -> Array:
        if isinstance(value, Mapping):
            raise self._refuse("an array", value)
        array = as_array(value, self.path)
        if array.shape != (0,) and (not array.ndim or array.shape[1:] != self.shape):
            raise InvalidInputError(f"{self.path}: expected shape {self._axes}, got {array.shape}")
        return cast(array, dtype_named(self.dtype), self.path)

    def check_blobs(self, blobs: list[bytes]) -> None:
        sizes = sizes_of(blobs)
        if len(odd := sizes[sizes % self._entry_bytes != 0]):
            raise InvalidInputError(
                f"{self.path}: {odd[0]:,} bytes don't add up to entries of {self._entry_bytes:,}"
            )

    def decode(self, rows: Any, lead: tuple[int, ...]) -> Ragged:
        blobs = rows.reshape(-1).tolist()
        lengths = sizes_of(blobs) // self._entry_bytes
        shape = (int(lengths.sum()), *self.shape)
        values = np.ndarray(shape, dtype_named(self.dtype), bytearray().join(blobs))
        return Ragged.from_lengths(values, lengths.reshape(lead))

    def decoded_bytes(self, chunks: Chunks, wanted: Array) -> int:
        return int(np.append(0, chunks.sizes)[wanted].sum())

    @property
    def _axes(self) -> str:
        return f"({', '.join(['any', *map(str, self.shape)])})"

    def __str__(self) -> str:
        return f"{self.path} {self.dtype} {self._axes}"


def unwrapped(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and not value.ndim else value
