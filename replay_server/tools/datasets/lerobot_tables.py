"""A LeRobot dataset's Parquet files, streamed: its tasks, its list of episodes, and their rows."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.extras import needs_extra
from replay_server.tools.datasets.dataset import parsing
from replay_server.tools.datasets.lerobot_folder import INCOMPLETE, INFO, Feature, Folder
from replay_server.tools.wording import amount, counted

with needs_extra("lerobot"):
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

_TASKS, _EPISODES = "meta/tasks.parquet", "meta/episodes"
_TASK_COLUMNS = "task", "__index_level_0__"  # pandas' index, with a name or without
_BATCH_ROWS = 128  # few, since a row may hold pictures
_MAGIC = b"PAR1"
_BITS = 8, 16, 32, 64
_NUMBERS = {"bool", "float16", "float32", "float64"}
_NUMBERS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in _BITS}


@dataclass(frozen=True)
class Episode:
    number: int
    entry: dict[str, Any]  # in the list of episodes
    rows: Any  # an Arrow table


def is_plain(feature: Feature) -> bool:
    """Whether it is numbers of one shape, or one text."""
    if feature.dtype == "string":
        return feature.shape == (1,)
    return feature.dtype in _NUMBERS and None not in feature.shape


def to_numpy(column: Any, feature: Feature) -> Array:
    """Of a plain feature. One of shape (1,) has no axis, as in LeRobot's loader."""
    shape = () if feature.shape == (1,) else feature.shape
    values, sizes = column.combine_chunks(), []
    if isinstance(values, pa.ExtensionArray):  # if Hugging Face's `datasets` has been imported
        values = values.storage
    while not values.null_count and pa.types.is_nested(values.type):
        sizes += pc.unique(pc.list_value_length(values)).to_pylist()[:2]
        values = values.flatten()
    if values.null_count:
        raise InvalidInputError("some of its values are missing")
    if tuple(sizes) not in (shape, feature.shape):
        raise InvalidInputError(f"not all its rows have the shape {feature.shape}, as {INFO} says")
    array: Array = values.cast(feature.dtype).to_numpy(zero_copy_only=False)
    return array.reshape(len(column), *shape)


class Tasks:
    def __init__(self, folder: Folder) -> None:
        with _opened(folder, _TASKS) as file:
            names = [name for name in _TASK_COLUMNS if name in file.schema_arrow.names]
            if not names:
                raise InvalidInputError("it has no column 'task'")
            self._texts = to_numpy(file.read(names[:1])[0], Feature(dtype="string", shape=(1,)))

    def texts(self, indices: Array) -> Array:
        if (unknown := indices[(indices < 0) | (indices >= len(self._texts))]).size:
            raise InvalidInputError(
                f"its task_index is {unknown[0]}, but {_TASKS} has "
                f"{counted(len(self._texts), 'task')}. {INCOMPLETE}"
            )
        texts: Array = self._texts[indices]
        return texts


def episodes(
    folder: Folder, entry_columns: Sequence[str], columns: Sequence[str]
) -> Iterator[Episode]:
    """Like LeRobot's loader, this takes the files under data/ end to end."""
    runs = itertools.groupby(_runs(folder, columns), key=lambda run: run[0])
    for number, entry in enumerate(_entries(folder, entry_columns)):
        found, pieces = next(runs, (None, ()))
        tables = [rows for _, rows in pieces] if found == number else []
        if (count := sum(map(len, tables))) != entry["length"]:
            chunk, file = entry["data/chunk_index"], entry["data/file_index"]
            with folder.reading(folder.name("data_path", chunk_index=chunk, file_index=file)):
                raise InvalidInputError(
                    f"episode {number} has {counted(count, 'row')} where it is due, and "
                    f"{_EPISODES} counts {entry['length']:,}. {INCOMPLETE}"
                )
        with parsing(f"episode {number}"):
            rows = pa.concat_tables(tables)
        yield Episode(number, entry, rows)
    if surplus := next(runs, None):
        raise InvalidInputError(
            f"data/ has rows of episode {surplus[0]} after the last that {_EPISODES} lists. "
            f"{INCOMPLETE}"
        )


def check_columns(folder: Folder, columns: Sequence[str]) -> None:
    for name in folder.tables("data"):
        with _opened(folder, name, columns):
            pass


def _entries(folder: Folder, more_columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    columns = ["episode_index", "length", "data/chunk_index", "data/file_index", *more_columns]
    count = frames = 0
    for name in folder.tables(_EPISODES):
        with _opened(folder, name, columns) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns):
                for entry in batch.to_pylist():
                    if entry["episode_index"] != count:
                        raise InvalidInputError(
                            f"it lists episode {entry['episode_index']} where episode {count} is "
                            f"due. {INCOMPLETE}"
                        )
                    if empty := [column for column in columns if entry[column] is None]:
                        raise InvalidInputError(f"episode {count} has no {empty[0]}. {INCOMPLETE}")
                    frames += limits.whole_number(f"episode {count}'s length", entry["length"], 1)
                    count += 1
                    yield entry
    info = folder.info
    if (count, frames) != (info.total_episodes, info.total_frames):
        raise InvalidInputError(
            f"{INFO} counts {amount(info.total_frames, info.total_episodes)}, but {_EPISODES} "
            f"lists {amount(frames, count)}. {INCOMPLETE}"
        )


def _runs(folder: Folder, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Consecutive rows of one episode, with its number."""
    for name in folder.tables("data"):
        with _opened(folder, name, columns) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                rows = pa.Table.from_batches([batch])
                numbers = to_numpy(rows["episode_index"], Feature(dtype="int64", shape=(1,)))
                edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(rows)]
                for start, stop in itertools.pairwise(edges):
                    yield int(numbers[start]), rows[start:stop]


@contextlib.contextmanager
def _opened(folder: Folder, name: str, columns: Sequence[str] = ()) -> Iterator[Any]:
    with folder.reading(name) as path, pa.OSFile(str(path)) as source:
        source.seek(max(0, source.size() - len(_MAGIC)))
        if source.read() != _MAGIC:
            raise InvalidInputError(f"this Parquet file is cut off or unfinished. {INCOMPLETE}")
        # With a buffer it reads a page at a time, though a row group may be the whole file.
        file = pq.ParquetFile(source, buffer_size=limits.MIB, pre_buffer=False)
        if missing := sorted(set(columns) - set(file.schema_arrow.names)):
            raise InvalidInputError(f"it has no column {missing[0]!r}. {INCOMPLETE}")
        yield file
