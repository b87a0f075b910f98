"""Pictures that are kept as JPEG. Actors encode them, learners decode them, shards do neither."""

import functools
import itertools
import math
import operator
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError, ReplayError
from replay_common.fields import Field
from replay_common.recycling import recycled
from replay_common.variable_fields import VariableField

_MAX_SIDE = 65_500  # libjpeg's
_THREAD_BYTES = 1 << 19  # of pictures: less is not worth starting a thread for
_MOST_THREADS = 8
_SEGMENT = struct.Struct(">BBH")  # 0xFF, a marker, and a length that includes its own two bytes
_FRAME = struct.Struct(">BHHB")  # bits in a sample, height, width, channels
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_MOST_SEGMENTS = 64  # before the frame's


@dataclass(frozen=True)
class PictureField(VariableField):
    """uint8, as HW, HWC or CHW with 1 or 3 channels."""

    quality: int = 90

    def __post_init__(self) -> None:
        is_picture = self.dtype == "uint8" and len(self.shape) in (2, 3)
        if not is_picture or self._size[2] not in (1, 3) or not all(self.shape):
            raise InvalidInputError(
                f"{self.path}: a jpeg field takes uint8 pictures, as HW, HWC or CHW with 1 or 3 "
                f"channels; got {self.dtype} {self.shape}"
            )
        if max(self.shape) > _MAX_SIDE:
            raise InvalidInputError(f"{self.path}: a JPEG's sides are at most {_MAX_SIDE:,}")

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape)

    @property
    def _channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape[2] not in (1, 3)

    @property
    def _size(self) -> tuple[int, ...]:
        """Height, width and channels."""
        return (*self.shape[1:], self.shape[0]) if self._channels_first else (*self.shape, 1)[:3]

    def to_blob(self, value: Any) -> bytes:
        picture = Field.conform(self, value)
        picture = picture.transpose(1, 2, 0) if self._channels_first else picture
        picture = np.ascontiguousarray(picture).reshape(self._size)
        colours = ("RGB", "420") if self._size[2] == 3 else ("GRAY", "Gray")
        return bytes(simplejpeg().encode_jpeg(picture, self.quality, *colours))

    def check_blobs(self, blobs: list[bytes]) -> None:
        unchecked = list(filter(None, blobs))
        if unchecked:  # One encoder gives all its pictures the same header.
            header = unchecked[0][: _claimed_size(unchecked[0])[1]]
            alike = operator.methodcaller("startswith", header)
            unchecked = [unchecked[0], *itertools.filterfalse(alike, unchecked)]
        for blob in unchecked:
            if (claimed := _claimed_size(blob)[0]) != self._size:
                got = "no sound header" if claimed is None else f"a header that says {claimed}"
                raise InvalidInputError(
                    f"{self.path}: expected a JPEG whose height, width and channels are "
                    f"{self._size}, got {got}"
                )

    def decode(self, rows: Any, lead: tuple[int, ...]) -> Array:
        """A picture that appears several times, as in stacks, is decoded once."""
        blobs = rows.reshape(-1).tolist()
        pictures = recycled((len(blobs), self.row_bytes))
        places: dict[int, int] = {}  # where each blob first appears
        sources = np.array([places.setdefault(id(blob), n) for n, blob in enumerate(blobs)], int)
        self.check_blobs(blobs)
        pending = iter(places.values())  # Threads take from it as they go, so none is left idle.
        threads = min(len(places) * self.row_bytes // _THREAD_BYTES, _cores(), _MOST_THREADS)
        decode = functools.partial(self._decode, blobs, pictures, pending)
        helpers = [_pool(os.getpid()).submit(decode) for _ in range(1, threads)]
        decode()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        repeats = sources != np.arange(len(blobs))
        pictures[repeats] = pictures[sources[repeats]]
        return pictures.reshape(lead + self.shape)

    def decode_all(self, outputs: list[Array], lead: tuple[int, ...]) -> list[Any]:
        return list(self.decode(np.stack(outputs), (len(outputs), *lead)))

    def _decode(self, blobs: list[bytes], pictures: Array, places: Iterator[int]) -> None:
        decode_jpeg, colours = simplejpeg().decode_jpeg, "RGB" if self._size[2] == 3 else "GRAY"
        scratch = np.empty(self._size, np.uint8) if self._channels_first else None
        try:
            for place in places:
                if not blobs[place]:
                    pictures[place] = 0
                elif scratch is None:
                    decode_jpeg(blobs[place], colours, buffer=pictures[place])
                else:
                    decode_jpeg(blobs[place], colours, buffer=scratch)
                    pictures[place].reshape(self.shape)[:] = scratch.transpose(2, 0, 1)
        except ValueError as error:
            raise ReplayError(f"{self.path}: a stored JPEG can't be decoded ({error})") from None

    def __str__(self) -> str:
        return f"{super().__str__()} as JPEG of quality {self.quality}"


def simplejpeg() -> Any:
    try:
        import simplejpeg
    except ImportError:
        raise InvalidInputError(
            "a table's jpeg fields need simplejpeg: pip install 'replay-server[jpeg]'"
        ) from None
    return simplejpeg


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS, "replay jpeg")


def _cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _claimed_size(blob: bytes) -> tuple[tuple[int, ...] | None, int]:
    """And how many of the first bytes tell it."""
    at = 2
    if not blob.startswith(b"\xff\xd8"):
        return None, 0
    for _ in range(_MOST_SEGMENTS):
        if at + _SEGMENT.size + _FRAME.size > len(blob):
            break
        start, marker, length = _SEGMENT.unpack_from(blob, at)
        if start != 0xFF:
            break
        if marker in _FRAME_MARKERS:
            bits, *size = _FRAME.unpack_from(blob, at + _SEGMENT.size)
            return tuple(size) if bits == 8 else None, at + _SEGMENT.size + _FRAME.size
        at += 2 + length
    return None, 0
