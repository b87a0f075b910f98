"""Writes frames as a GIF."""

import io
from pathlib import Path

from replay_client import ReplayError
from replay_common.arrays import Array
from replay_common.extras import needs_extra

with needs_extra("gif"):
    from PIL import Image

_FRAME_MILLISECONDS = 50
_SMALLEST_SIDE = 128  # boards and grids are enlarged towards this


def save_gif(frames: Array, file: Path) -> None:
    height, width = frames.shape[1:3]
    zoom = max(_SMALLEST_SIDE // max(height, width), 1)
    images = (
        Image.fromarray(frame).resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
        for frame in frames
    )
    encoded = io.BytesIO()  # so that a file that is there already outlives a Ctrl-C
    next(images).save(
        encoded, "GIF", save_all=True, append_images=images, duration=_FRAME_MILLISECONDS, loop=0
    )
    try:
        file.write_bytes(encoded.getvalue())
    except OSError as error:
        raise ReplayError(f"cannot write {str(file)!r}: {error.strerror}") from None
