"""Pictures that are kept as JPEG. Actors encode them, learners decode them, shards do neither."""

import math
import os
import struct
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
        for blob in filter(None, blobs):
            if (claimed := _claimed_size(blob)) != self._size:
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
        firsts = list(places.values())

        def decode_part(part: list[int]) -> None:
            for place in part:
                self._decode_into(blobs[place], pictures[place])

        threads = min(len(firsts) * self.row_bytes // _THREAD_BYTES, _cores(), _MOST_THREADS)
        if threads < 2:
            decode_part(firsts)
        else:
            with ThreadPoolExecutor(threads, "replay jpeg") as pool:
                list(pool.map(decode_part, [firsts[n::threads] for n in range(threads)]))
        repeats = sources != np.arange(len(blobs))
        pictures[repeats] = pictures[sources[repeats]]
        return pictures.reshape(lead + self.shape)

    def decode_all(self, outputs: list[Array], lead: tuple[int, ...]) -> list[Any]:
        return list(self.decode(np.stack(outputs), (len(outputs), *lead)))

    def _decode_into(self, blob: bytes, row: Array) -> None:
        if not blob:
            row[:] = 0
            return
        self.check_blobs([blob])
        colours = "RGB" if self._size[2] == 3 else "GRAY"
        room = np.empty_like(row) if self._channels_first else row
        decode_jpeg = simplejpeg().decode_jpeg
        try:
            picture = decode_jpeg(blob, colours, buffer=room)
        except ValueError as error:
            raise ReplayError(f"{self.path}: a stored JPEG can't be decoded ({error})") from None
        if self._channels_first:
            row.reshape(self.shape)[:] = picture.transpose(2, 0, 1)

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


def _cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _claimed_size(blob: bytes) -> tuple[int, ...] | None:
    at = 2
    if not blob.startswith(b"\xff\xd8"):
        return None
    for _ in range(_MOST_SEGMENTS):
        if at + _SEGMENT.size + _FRAME.size > len(blob):
            break
        start, marker, length = _SEGMENT.unpack_from(blob, at)
        if start != 0xFF:
            break
        if marker in _FRAME_MARKERS:
            bits, *size = _FRAME.unpack_from(blob, at + _SEGMENT.size)
            return tuple(size) if bits == 8 else None
        at += 2 + length
    return None
