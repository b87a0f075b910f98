"""A LeRobot dataset's cameras: videos beside the tables, and images inside them.

Pictures come as HWC: uint8, or float32 millimetres for depth.
"""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.extras import needs_extra
from replay_server.tools.datasets.dataset import parsing
from replay_server.tools.datasets.lerobot_folder import INCOMPLETE, Depth, Folder
from replay_server.tools.datasets.lerobot_tables import Episode

with needs_extra("lerobot"):
    import av
    from av.video.reformatter import VideoReformatter
    from PIL import Image, ImageOps

_DEPTH_CODES = 1 << 12
_MM_PER_METRE = 1000
_IMAGE_FORMATS = ["PNG", "JPEG", "TIFF"]


class Camera(Protocol):
    columns: list[str]  # that it needs of an episode's rows
    entry_columns: list[str]  # and of the episode's entry

    def check(self, episode: Episode, timestamps: Array) -> None:
        """Refuses what can be seen to be wrong without decoding, and without `columns`."""

    def pictures(self, episode: Episode, timestamps: Array) -> Iterator[tuple[Any, Array]]:
        """Each with the rows that it is for. A later picture for a row replaces an earlier one."""


class ImageCamera:
    def __init__(self, folder: Folder, key: str) -> None:
        depth = folder.info.features[key].depth()
        self._key = key
        self._in_metres = depth is not None and depth.image_unit == "m"
        self.columns = [key]
        self.entry_columns: list[str] = []

    def check(self, episode: Episode, timestamps: Array) -> None:
        pass

    def pictures(self, episode: Episode, timestamps: Array) -> Iterator[tuple[Any, Array]]:
        for row, cell in enumerate(episode.rows[self._key]):
            if not (encoded := (cell.as_py() or {}).get("bytes")):
                raise InvalidInputError(
                    f"frame {row} has no picture in the Parquet file, where LeRobot embeds them"
                )
            image = Image.open(io.BytesIO(encoded), formats=_IMAGE_FORMATS)
            ImageOps.exif_transpose(image, in_place=True)  # as LeRobot's loader does
            picture = np.atleast_3d(np.asarray(image))
            if picture.dtype != np.uint8:
                picture = picture.astype(np.float32) * (_MM_PER_METRE if self._in_metres else 1)
            yield row, picture


class VideoCamera:
    """A row's picture is the frame nearest to its timestamp, counted from the episode's start."""

    def __init__(self, folder: Folder, key: str) -> None:
        depth = folder.info.features[key].depth()
        self._folder, self._key = folder, key
        self._tolerance = 0.5 / folder.info.fps  # any further, and the frame is another row's
        self._depths = _depths_by_code(depth) if depth else None
        self._size: tuple[int, int] | None = None
        self._listed: tuple[str, Array] | None = None  # the last file checked, and its times
        self.columns: list[str] = []
        self.entry_columns = [
            f"videos/{key}/{fact}" for fact in ("chunk_index", "file_index", "from_timestamp")
        ]

    def check(self, episode: Episode, timestamps: Array) -> None:
        name, wanted = self._locate(episode, timestamps)
        if self._listed is None or self._listed[0] != name:
            self._listed = name, self._list_times(name)
        times = self._listed[1]
        firsts = np.searchsorted(times, wanted - self._tolerance, side="right")
        stops = np.searchsorted(times, wanted + self._tolerance)
        with parsing(name):
            _refuse_gaps(wanted[firsts >= stops])

    def pictures(self, episode: Episode, timestamps: Array) -> Iterator[tuple[Any, Array]]:
        name, wanted = self._locate(episode, timestamps)
        misses = np.full(len(wanted), self._tolerance)  # of each row's best frame so far
        converter, end = VideoReformatter(), wanted.max()
        pixels = "rgb24" if self._depths is None else "gray12le"
        with self._opened(name) as (video, stream):
            stream.thread_type = "AUTO"
            start = max(0, wanted.min() - self._tolerance)
            video.seek(int(start / stream.time_base), stream=stream)
            for frame in video.decode(stream):
                distances = np.abs(wanted - frame.time)
                if (rows := np.flatnonzero(distances < misses)).size:
                    if frame.is_corrupt:
                        raise InvalidInputError(f"its frame at {frame.time:.3f} s is damaged")
                    misses[rows] = distances[rows]
                    picture: Array = converter.reformat(frame, format=pixels).to_ndarray()
                    yield rows, picture if self._depths is None else self._depths[picture]
                if frame.time >= end:
                    break
            _refuse_gaps(wanted[misses >= self._tolerance])

    def _locate(self, episode: Episode, timestamps: Array) -> tuple[str, Array]:
        """The file, and each row's time in it."""
        chunk, file, start = (episode.entry[column] for column in self.entry_columns)
        name = self._folder.name(
            "video_path", video_key=self._key, chunk_index=chunk, file_index=file
        )
        return name, start + timestamps.astype(np.float64)

    def _list_times(self, name: str) -> Array:
        """Of the frames that are whole. The file's own index also lists those that are cut off."""
        with self._opened(name) as (video, stream):
            size = stream.height, stream.width
            self._size = self._size or size
            if size != self._size:
                raise InvalidInputError(
                    f"its pictures have the size {size}, and earlier ones {self._size}"
                )
            packets = video.demux(stream)
            ticks = (each.pts for each in packets if each.size and not each.is_corrupt)
            return np.sort(np.fromiter(ticks, np.int64)) * float(stream.time_base)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[Any, Any]]:
        with self._folder.reading(name) as path:
            # Left to guess, FFmpeg takes a name for a URL, or a file for a playlist of URLs.
            local = {"protocol_whitelist": "file"}
            try:
                video = av.open(f"file:{path}", format="mp4", container_options=local)
            except (av.InvalidDataError, av.EOFError):
                raise InvalidInputError(f"it is cut off, or no MP4 file. {INCOMPLETE}") from None
            with video:
                if not video.streams.video or not video.streams.video[0].codec_context:
                    raise InvalidInputError(
                        f"it is cut off, or has no video that PyAV decodes. {INCOMPLETE}"
                    )
                yield video, video.streams.video[0]


CAMERAS: dict[str, type[ImageCamera | VideoCamera]] = {"image": ImageCamera, "video": VideoCamera}


def _refuse_gaps(times: Array) -> None:
    if times.size:
        raise InvalidInputError(
            f"it has no frame at {times[0]:.3f} s, so it is cut off, or out of step with the "
            f"rows. {INCOMPLETE}"
        )


def _depths_by_code(depth: Depth) -> Array:
    """A depth video holds 12-bit codes, spread evenly over the depths or their logarithms."""
    near, far, shift, by_log = depth.near, depth.far, depth.shift, depth.by_log
    low, high = (math.log(near + shift), math.log(far + shift)) if by_log else (near, far)
    # In float32, so that it rounds as LeRobot's loader does.
    metres: Array = np.arange(_DEPTH_CODES, dtype=np.float32)
    metres = metres * ((high - low) / (_DEPTH_CODES - 1)) + low
    if by_log:
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - shift
    millimetres: Array = np.rint(metres.clip(near, far) * _MM_PER_METRE).clip(0, 0xFFFF)
    return millimetres[:, None]
