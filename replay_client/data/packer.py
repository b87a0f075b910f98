"""The quick way from one nested value to the bytes of its fields, for step-by-step writing."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_client.data.arrays import dtype_named
from replay_client.data.schema import Branch, Field, Nest

Packer = Callable[[Any, list[bytes]], None]  # appends one bytes object for each field

_STRUCT_CODES = {
    "bool": "?",
    "float32": "f",
    "float64": "d",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "uint8": "B",
    "uint16": "H",
    "uint32": "I",
    "uint64": "Q",
}


def packer(nest: Nest, lead: tuple[int, ...] = ()) -> Packer:
    """Accepts and refuses exactly what `flatten` does, with short cuts for the usual types."""
    if isinstance(nest, Branch):
        return _branch_packer(nest, lead)
    if not lead and not nest.shape and nest.dtype in _STRUCT_CODES:
        return _scalar_packer(nest)
    return _array_packer(nest, lead)


def _branch_packer(branch: Branch, lead: tuple[int, ...]) -> Packer:
    children = [packer(child, lead) for child in branch.children]
    split = branch.split

    def pack(value: Any, row: list[bytes]) -> None:
        for child, part in zip(children, split(value), strict=True):
            child(part, row)

    return pack


def _array_packer(field: Field, lead: tuple[int, ...]) -> Packer:
    dtype, shape, ndarray = dtype_named(field.dtype), lead + field.shape, np.ndarray

    def pack(value: Any, row: list[bytes]) -> None:
        if type(value) is not ndarray or value.dtype != dtype or value.shape != shape:
            value = field.conform(value, lead)
        row.append(value.tobytes())

    return pack


def _scalar_packer(field: Field) -> Packer:
    dtype = dtype_named(field.dtype)
    as_bytes = struct.Struct("<" + _STRUCT_CODES[field.dtype]).pack
    general = _array_packer(field, ())
    # struct raises where these would not survive.
    quick: set[type] = {dtype.type, bool}
    if dtype.kind == "f":
        quick |= {float, np.float32, np.float64}
        if field.is_reward:
            quick |= {np.int32, np.int64}
    elif dtype.kind != "b":
        quick |= {int, np.int32, np.int64}

    def pack(value: Any, row: list[bytes]) -> None:
        if type(value) in quick and value == value:  # struct could change a NaN's bits
            try:
                return row.append(as_bytes(value))
            except (struct.error, OverflowError):
                pass
        return general(value, row)

    return pack
