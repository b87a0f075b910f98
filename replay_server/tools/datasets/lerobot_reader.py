"""Reads a LeRobot dataset from its folder, as episodes whose keys keep LeRobot's names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_server.tools.datasets import lerobot_tables as tables
from replay_server.tools.datasets.dataset import Dataset, Portion, parsing
from replay_server.tools.datasets.lerobot_cameras import CAMERAS, Camera
from replay_server.tools.datasets.lerobot_folder import INFO, Folder
from replay_server.tools.datasets.lerobot_tables import Episode

_REQUIRED = "timestamp", "episode_index", "task_index"


def read(path: Path, progress: Progress) -> Dataset:
    reader = _Reader(Folder(path))

    def portions() -> Iterator[Portion]:
        reader.check(progress)
        yield from reader.portions()

    return Dataset(True, reader.steps, portions(), reader.left_out)


class _Reader:
    def __init__(self, folder: Folder) -> None:
        features = folder.info.features
        self._folder, self.steps = folder, folder.info.total_frames
        self._plain = {key: each for key, each in features.items() if tables.is_plain(each)}
        if missing := [key for key in _REQUIRED if key not in self._plain]:
            raise InvalidInputError(f"{INFO}: its features lack {missing[0]!r}")
        self._cameras: dict[str, Camera] = {}
        for key, feature in features.items():
            if feature.dtype in CAMERAS:
                with parsing(f"{INFO}: {key}"):
                    self._cameras[key] = CAMERAS[feature.dtype](folder, key)
        self.left_out = features.keys() - self._plain.keys() - self._cameras.keys()
        self._tasks = tables.Tasks(folder)
        cameras = self._cameras.values()
        self._columns = [*self._plain, *(name for each in cameras for name in each.columns)]
        self._entry_columns = [name for each in cameras for name in each.entry_columns]

    def check(self, progress: Progress) -> None:
        """Goes through everything but the pictures themselves, which take long to decode."""
        task = progress.add_task("Checking", total=self.steps)
        tables.check_columns(self._folder, self._columns)
        for episode in tables.episodes(self._folder, self._entry_columns, list(self._plain)):
            with parsing(f"episode {episode.number}"):
                columns = self._plain_columns(episode)
                self._tasks.texts(columns["task_index"])
                for camera in self._cameras.values():
                    camera.check(episode, columns["timestamp"])
            progress.advance(task, len(episode.rows))

    def portions(self) -> Iterator[Portion]:
        return map(self._portion, tables.episodes(self._folder, self._entry_columns, self._columns))

    def _plain_columns(self, episode: Episode) -> dict[str, Array]:
        columns = {}
        for key, feature in self._plain.items():
            with parsing(key):
                columns[key] = tables.to_numpy(episode.rows[key], feature)
        return columns

    def _portion(self, episode: Episode) -> Portion:
        steps = len(episode.rows)
        with parsing(name := f"episode {episode.number}"):
            columns = self._plain_columns(episode)  # what no other part takes becomes the extras
            obs = {key: columns.pop(key) for key in list(columns) if _is_observation(key)}
            obs["task"] = self._tasks.texts(columns["task_index"])
            obs = {key: np.concatenate([rows, rows[-1:]]) for key, rows in obs.items()}
            for key, camera in self._cameras.items():
                with parsing(key):
                    obs[key] = _film(camera.pictures(episode, columns["timestamp"]), steps)
        last = np.arange(steps) == steps - 1
        terminated = _is_terminated(columns)
        data = {
            "obs": obs,
            "action": _take_action(columns),
            "reward": columns.pop("next.reward", np.zeros(steps)).astype(np.float32),
            "terminated": last & terminated,
            "truncated": last & (not terminated),
            "extras": columns,
        }
        return Portion(name, steps, data, None)


def _is_observation(key: str) -> bool:
    return key.partition(".")[0] == "observation"


def _film(pictures: Iterator[tuple[Any, Array]], steps: int) -> Array:
    """An episode's pictures, and the last again, in one array that is never copied."""
    film = None
    for rows, picture in pictures:
        if film is None:
            film = np.empty((steps + 1, *picture.shape), picture.dtype)
        if (picture.dtype, picture.shape) != (film.dtype, film.shape[1:]):
            raise InvalidInputError(
                f"frame {np.min(rows)} is {picture.dtype} {picture.shape}, and the first "
                f"{film.dtype} {film.shape[1:]}"
            )
        film[rows] = picture
    assert film is not None
    film[-1] = film[-2]
    return film


def _take_action(columns: dict[str, Array]) -> Any:
    for key in "action", "actions":  # openpi's datasets have the second
        if key in columns:
            return columns.pop(key)
    # Without its prefix, a key's path in the table is its name in LeRobot.
    keys = [key for key in columns if key.startswith("action.")]
    return {key.removeprefix("action."): columns.pop(key) for key in keys}


def _is_terminated(columns: dict[str, Array]) -> bool:
    """Only the last frame counts: some datasets raise a flag early, and go on."""
    success, done, truncated = (
        key in columns and bool(columns[key][-1].any())
        for key in ("next.success", "next.done", "next.truncated")
    )
    return success or (done and not truncated)
