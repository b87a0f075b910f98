"""Finds the leaves that are one array under several names, as a model's embeddings often are."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from replay_common.fields import Field


def find_ties(leaves: Iterable[tuple[Field, Any]]) -> dict[int, int]:
    """From each tied leaf's number to that of the first leaf with the same memory.

    The caller keeps the values alive, or a later one could take an earlier one's address.
    """
    firsts: dict[Hashable, int] = {}
    ties = {}
    for number, (field, value) in enumerate(leaves):
        if field.row_bytes and not np.isscalar(value):
            first = firsts.setdefault((field.dtype, field.shape, _memory_of(value)), number)
            if first != number:
                ties[number] = first
    return ties


def _memory_of(value: Any) -> Hashable:
    """Its device, address and strides, and anything else that changes how it is read."""
    if isinstance(value, np.ndarray):
        swapped = () if value.dtype.isnative else ("swapped",)
        return "cpu", value.ctypes.data, value.strides, *swapped
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    # Subclasses and lazy tensors may have no address of their own.
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.data_ptr():
        strides = tuple(stride * value.element_size() for stride in value.stride())
        signs = (value.is_conj(), value.is_neg())
        return str(value.device), value.data_ptr(), strides, *(signs if any(signs) else ())
    return id(value)
