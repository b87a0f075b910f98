"""Files of checksummed records: writing, reading and syncing them. See docs/storage.md."""

import contextlib
import fcntl
import mmap
import os
import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from replay_common.errors import ReplayError
from replay_server.core.records import Code

FORMAT = 3  # rises before an addition to the files is released. Every earlier format is read too.

_MAGIC = b"RPLY"
_FIELDS = struct.Struct("<4sIQQ")  # magic, code, the payload's length and checksum
_HEADER = struct.Struct("<24sQ")  # those, and their own checksum
_PADDING = bytes(8)
_CODES = frozenset(Code)


class LaterFormatError(ReplayError):
    """A sound file that only a later release can read. That is no damage, so it stops a salvage."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(
            f"{path} {what}, and this version of replay-server reads format 1 to format {FORMAT}. "
            f"Nothing was changed: upgrade it"
        )


class StoredRecord(NamedTuple):
    code: Code
    buffers: list[memoryview]
    end: int  # in its file


class Damage(NamedTuple):
    offset: int
    at_end: bool  # no sound header follows, as when a write was cut short


def frame(code: Code, parts: Sequence[Any]) -> list[Any]:
    """What to write for one record, end to end. `parts` are bytes or arrays, and are not copied."""
    views = [
        p if type(p) is bytes else np.ascontiguousarray(p).reshape(-1).view(np.uint8) for p in parts
    ]
    buffers: list[Any] = [struct.pack(f"<{len(views) + 1}Q", len(views), *map(len, views))]
    for view in views:
        buffers += [view, _PADDING[: -len(view) % 8]]
    checksum = xxhash.xxh3_64()
    for buffer in buffers:
        checksum.update(buffer)
    fields = _FIELDS.pack(_MAGIC, code, sum(map(len, buffers)), checksum.intdigest())
    return [_HEADER.pack(fields, xxhash.xxh3_64_intdigest(fields)), *buffers]


def read_records(path: Path, only: Collection[Code] = ()) -> Iterator[StoredRecord | Damage]:
    """Goes on after damage, from the next sound header. With `only`, other records are skipped."""
    with path.open("rb") as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset < size:
            file.seek(offset)
            header = _parse_header(file.read(_HEADER.size))
            search_from = offset + 1
            if header is not None:
                code, length, checksum = header
                search_from = end = offset + _HEADER.size + length
                if only and code not in only and end <= size:
                    offset = end
                    continue
                payload = file.read(length) if end <= size else b""
                sound = end <= size and xxhash.xxh3_64_intdigest(payload) == checksum
                if sound and code not in _CODES:
                    raise LaterFormatError(
                        path, f"has a record of kind {code}, from a later format"
                    )
                if sound and (parts := _split(payload)) is not None:
                    yield StoredRecord(Code(code), parts, end)
                    offset = end
                    continue
            following = _next_header(file.fileno(), search_from, size)
            yield Damage(offset, at_end=following == size)
            offset = following


def _parse_header(data: bytes) -> tuple[int, int, int] | None:
    if len(data) < _HEADER.size:
        return None
    fields, checksum = _HEADER.unpack(data)
    magic, code, length, payload_checksum = _FIELDS.unpack(fields)
    sound = magic == _MAGIC and xxhash.xxh3_64_intdigest(fields) == checksum
    return (code, length, payload_checksum) if sound else None


def _split(payload: bytes) -> list[memoryview] | None:
    count = int.from_bytes(payload[:8], "little")
    if 8 * (count + 1) > len(payload):
        return None
    view, start, parts = memoryview(payload), 8 * (count + 1), []
    for length in struct.unpack_from(f"<{count}Q", payload, 8):
        parts.append(view[start : start + length])
        start += length + -length % 8
    return parts if start == len(payload) else None


def _next_header(descriptor: int, start: int, size: int) -> int:
    with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as data:
        while start < size and (start := data.find(_MAGIC, start)) >= 0:
            if _parse_header(data[start : start + _HEADER.size]):
                return start
            start += 1
    return size


def sync_file(descriptor: int) -> None:
    if full := getattr(fcntl, "F_FULLFSYNC", None):  # on macOS, fsync stops at the drive's cache
        with contextlib.suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, full)
            return
    os.fsync(descriptor)


def sync_path(path: Path) -> None:
    """Of a file, or of a directory's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)
