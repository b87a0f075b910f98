"""A LeRobot dataset's folder: what meta/info.json says of it, and where its files are."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

import pydantic

from replay_common.errors import InvalidInputError
from replay_server.tools.datasets.dataset import parsing

INFO = "meta/info.json"
INCOMPLETE = (
    "If the dataset was downloaded or copied, do that again. If it was recorded here, the "
    "recording must end with LeRobotDataset.finalize()"
)
_LFS_POINTER = b"version https://git-lfs"
# str.format would also follow attributes, and pad to any width.
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Depth(pydantic.BaseModel, allow_inf_nan=False):
    """How a depth camera's values are stored, with LeRobot's defaults. Distances are in metres."""

    near: float = pydantic.Field(0.01, alias="video.depth_min")
    far: float = pydantic.Field(10.0, alias="video.depth_max")
    shift: float = pydantic.Field(3.5, alias="video.shift")
    by_log: bool = pydantic.Field(True, alias="video.use_log")
    image_unit: Literal["m", "mm"] = pydantic.Field("mm", alias="depth_unit")


class Feature(pydantic.BaseModel):
    dtype: str
    shape: tuple[int | None, ...]
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None  # where converted datasets may have it

    def depth(self) -> Depth | None:
        """None unless it is a depth camera."""
        facts = (self.video_info or {}) | (self.info or {})
        if not facts.get("is_depth_map") and not facts.get("video.is_depth_map"):
            return None
        return _validated(Depth, {key: each for key, each in facts.items() if each is not None})


class Info(pydantic.BaseModel):
    fps: float = pydantic.Field(gt=0, allow_inf_nan=False)
    total_episodes: pydantic.NonNegativeInt
    total_frames: pydantic.NonNegativeInt
    features: dict[str, Feature]
    data_path: str = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path: str | None = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


class Folder:
    """Files are named by their paths inside it, as errors show them."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        with self.reading(INFO) as path:
            self.info = _parse_info(path.read_bytes())

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Errors in the block get the file's name."""
        with parsing(name):
            # Links are not resolved: in a Hugging Face cache each file is one, and leads outside.
            if Path(name).anchor or ".." in Path(name).parts:
                raise InvalidInputError(f"{INFO} gives this path, outside the dataset's folder")
            if not (path := self._root / name).is_file():
                raise InvalidInputError(f"this file is missing. {INCOMPLETE}")
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise InvalidInputError(
                        "this is a Git LFS pointer, not the file: run `git lfs pull` in the "
                        "dataset's folder"
                    )
            yield path

    def tables(self, folder: str) -> list[str]:
        """The Parquet files of a folder's chunks, in order, less hidden ones such as macOS adds."""
        paths = (self._root / folder).glob("[!.]*/[!.]*.parquet")
        return sorted(path.relative_to(self._root).as_posix() for path in paths)

    def name(self, template: str, **values: Any) -> str:
        """Fills in "data_path" or "video_path"."""
        with parsing(f"{template} in {INFO}"):
            if not (text := getattr(self.info, template)):
                raise InvalidInputError("it is empty, but the dataset has such files")
            return _PLACEHOLDER.sub(lambda found: format(values[found[1]], found[2] or ""), text)


def _parse_info(text: bytes) -> Info:
    raw = json.loads(text)
    if not isinstance(raw, dict) or "codebase_version" not in raw:
        raise InvalidInputError("it has no codebase_version, so it is not LeRobot's")
    version = str(raw["codebase_version"])[:50]
    major = version.removeprefix("v").partition(".")[0]
    if major in ("1", "2"):
        raise InvalidInputError(
            f"the dataset has LeRobot's earlier layout {version}, and an import reads v3. LeRobot "
            f"converts v2.1 with `python -m lerobot.scripts.convert_dataset_v21_to_v30`, and its "
            f"release 0.3.3 converts older layouts to v2.1"
        )
    if major != "3":
        raise InvalidInputError(f"the dataset has layout {version!r}, and an import reads only v3")
    if (storage := raw.get("storage_format")) not in (None, "lerobot"):
        raise InvalidInputError(
            f"its storage_format is {storage!r}, and an import reads only Parquet and MP4 files"
        )
    info = _validated(Info, raw)
    if not info.total_episodes:
        raise InvalidInputError("the dataset has no episodes")
    return info


def _validated(model: type[_Model], raw: Any) -> _Model:
    try:
        return model.model_validate(raw)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise InvalidInputError(f"{'/'.join(map(str, fault['loc']))}: {fault['msg']}") from None
