"""Observations as pictures. Nothing says which axis is which, so this goes by their lengths."""

import numpy as np

from replay_client import InvalidInputError
from replay_common.arrays import Array
from replay_common.paths import dotted
from replay_common.schema import Schema

_LONGEST_SIDE = 65_535  # of a GIF


def image_field(schema: Schema, path: str | None) -> int:
    """The number of the observation's field at `path`, or else of its largest picture."""
    fields = schema.fields[: schema.obs_fields]
    areas = {n: _area(field.shape) for n, field in enumerate(fields) if field.row_bytes}
    names = [(None, field.path, dotted(field.path)) for field in fields]
    fitting = [n for n, area in areas.items() if area and path in names[n]]
    if not fitting:
        wanted = "no observation is" if path is None else f"{path!r} is not an observation that is"
        there = ", ".join(f"{f.path} {f.shape}" if f.row_bytes else str(f) for f in fields)
        raise InvalidInputError(
            f"{wanted} a picture, with a height, a width and perhaps channels and a stack: "
            f"the table has {there}"
        )
    return max(fitting, key=lambda number: areas[number])


def as_frames(observations: Array) -> Array:
    """Pictures of uint8. Other dtypes are scaled to its range."""
    pictures = _arranged(observations)
    if pictures.dtype == np.uint8:
        return pictures
    # One at a time, since all of them as floats could take gigabytes.
    black = min(0, *(_levels(each).min() for each in pictures))
    white = max(1, *(_levels(each).max() for each in pictures))
    scale = (255 / 2) / (white / 2 - black / 2)  # halved, or white - black could overflow
    return np.stack([np.uint8(np.rint(_levels(each) * scale - black * scale)) for each in pictures])


def _levels(picture: Array) -> Array:
    values = (np.abs(picture) if picture.dtype.kind == "c" else picture).astype(np.float64)
    return np.where(np.isfinite(values), values, 0)


def _area(shape: tuple[int, ...]) -> int:
    """0 if this is no picture."""
    if 0 in shape or not 2 <= sum(length > 1 for length in shape) <= 4:
        return 0
    _, height, width, *_ = _arranged(np.empty((0, *shape))).shape
    return height * width if max(height, width) <= _LONGEST_SIDE else 0


def _arranged(observations: Array) -> Array:
    """[time, height, width], or with a last axis of 3 for colour."""
    shape = [length for length in observations.shape[1:] if length > 1]
    pictures = observations.reshape(len(observations), *shape)
    if pictures.ndim == 5:  # a stack of pictures that have channels
        pictures = pictures[:, -1]
    if pictures.ndim == 3:
        return pictures
    if pictures.shape[1] < pictures.shape[3]:
        pictures = np.moveaxis(pictures, 1, 3)
    # The last of a stack is the newest, be it of colour pictures or of grey ones.
    return pictures[..., -3:] if pictures.shape[3] % 3 == 0 else pictures[..., -1]
