"""Refuses a message that would swell when parsed: two bytes can stand for a whole submessage."""

import functools
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from replay_common import limits
from replay_common.errors import InvalidInputError

MAX_ENTRIES = 1 << 18  # fields and list elements, at any depth
_MAX_DEPTH = 2 * limits.MAX_NESTING
# A part with no messages in it, such as a list of blobs, swells at most eightfold. In a message of
# up to this size that is harmless, so such parts are not read.
_USUAL_BYTES = 4 * limits.MIB
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_PACKED = FieldDescriptor.TYPE_UINT32, FieldDescriptor.TYPE_UINT64, FieldDescriptor.TYPE_SINT32


def checked_size(descriptor: Any, raw: bytes) -> bytes:
    """Returns `raw`. Only the framing is read, and only where the limit could be passed."""
    if len(raw) > MAX_ENTRIES:
        try:
            _count(descriptor, memoryview(raw), 0, 0, thorough=len(raw) > _USUAL_BYTES)
        except LookupError:
            raise InvalidInputError(f"these bytes are not a whole {descriptor.name}") from None
    return raw


def _count(descriptor: Any, data: memoryview, entries: int, depth: int, thorough: bool) -> int:
    if depth and not thorough and _is_flat(descriptor):
        return entries
    limits.within("levels of nesting in one message", depth, _MAX_DEPTH)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        entries += 1
        if tag & 7 == _VARINT:
            at = _varint(data, at)[1]
        elif tag & 7 != _DELIMITED:
            at += _FIXED_SIZES[tag & 7]
        else:
            length, at = _varint(data, at)
            field = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field is not None and field.message_type is not None:
                entries = _count(
                    field.message_type, data[at : at + length], entries, depth + 1, thorough
                )
            elif field is not None and field.type in _PACKED:
                entries += length  # packed, at as little as a byte each
            at += length
        limits.within("fields and list elements in one message", entries, MAX_ENTRIES)
    return entries


@functools.cache
def _is_flat(descriptor: Any) -> bool:
    return all(field.message_type is None for field in descriptor.fields)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise IndexError
