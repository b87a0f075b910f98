"""Writes episodes as a Minari dataset in HDF5."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from replay_common.arrays import Array
from replay_common.chunks import MIN_ROW_BYTES
from replay_common.errors import InvalidInputError
from replay_common.extras import needs_extra
from replay_common.fields import Field
from replay_common.limits import MIB
from replay_common.nests import Branch, Nest
from replay_common.schema import Schema
from replay_common.steps import TERMINATED, TRUNCATED
from replay_common.variable_fields import TextField
from replay_server.tools.datasets import layout
from replay_server.tools.datasets.episodes import Episode, SpooledEpisodes
from replay_server.tools.datasets.minari_layout import (
    MANIFEST,
    NESTED_REWARDS,
    PRIORITIES,
    child_names,
    padded,
    places,
    to_box,
)
from replay_server.tools.datasets.spool import Column, Spool

with needs_extra("minari"):
    import h5py
    import minari
    import PIL  # noqa: F401 (Minari's storage imports it later)
    from gymnasium import spaces
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import NAMESPACE_METADATA_FILENAME


_USE_NPZ = "Export to a path that ends in .npz, which holds every field"


def check_fields(schema: Schema) -> None:
    for field in layout.stored_schema(schema).fields:
        if field.varies and not isinstance(field, TextField):
            raise InvalidInputError(
                f"Minari has no form for {field}: only its text may vary in size. {_USE_NPZ}"
            )


def _root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()


def dataset_id(path: Path) -> str:
    """The path from Minari's root or, for a folder elsewhere, an id made from its name."""
    root = _root()
    if not path.resolve().is_relative_to(root):
        name = re.sub(r"[^-\w]", "_", path.name)
        return name if re.search(r".-v\d+$", name) else f"{name}-v0"
    name = path.resolve().relative_to(root).as_posix()
    if not (match := DATASET_ID_RE.fullmatch(name)) or not match["version"]:
        raise InvalidInputError(  # one such folder breaks `minari list`
            f"{name!r} is under Minari's root, so it must be a dataset id, such as 'cartpole-v0'"
        )
    return name


def write(
    spool: Spool, episodes: SpooledEpisodes, path: Path, name: str, progress: Progress
) -> None:
    texts = {
        column.field: _text_space(column, episodes, number < spool.schema.obs_fields)
        for number, column in enumerate(spool.columns)
        if column.field.varies
    }
    folder = path.absolute() / "data"  # Minari can't measure a folder by a relative path
    folder.mkdir(parents=True)
    obs, action = (_space(spool.schema.parts[part], texts) for part in ("obs", "action"))
    storage = MinariStorage.new(folder, obs, action, jpeg_encoding=False)
    nests = dict(places(spool.schema))
    task = progress.add_task("Writing", total=spool.steps)
    with _new_hdf5(folder / "main_data.hdf5") as file:
        for number, episode in enumerate(episodes):
            group = file.create_group(f"episode_{number}")
            group.attrs.update(id=number, total_steps=episode.steps)
            _write_episode(group, nests, spool, episode)
            progress.advance(task, episode.steps)
    storage.update_metadata(
        {
            "dataset_id": name,
            "minari_version": minari.__version__,
            "total_episodes": len(episodes),
            "total_steps": spool.steps,
            "dataset_size": storage.get_size(),
            MANIFEST: layout.write_manifest(spool.schema),
        }
    )
    for namespace in Path(name).parents[:-1]:
        if not (metadata := _root() / namespace / NAMESPACE_METADATA_FILENAME).exists():
            metadata.write_text("{}")


@contextlib.contextmanager
def _new_hdf5(path: Path) -> Iterator[Any]:
    """Minari's own writer is not used, since it adds no checksums."""
    try:
        # From HDF5 1.10 on, the file's structure has checksums too. With a chunk cache, a full
        # disk would be met in a destructor, which loses the error and later crashes.
        with h5py.File(path, "w", libver=("v110", "v110"), rdcc_nbytes=0) as file:
            yield file
    except RuntimeError as error:  # h5py's word for some failed writes
        raise OSError(str(error)) from None


def _text_space(column: Column, episodes: SpooledEpisodes, of_obs: bool) -> spaces.Text:
    """The smallest that holds all of the column."""
    characters: set[str] = set()
    longest = 0
    for episode in episodes:
        texts = set(column.read(episode.rows(of_obs)))
        characters.update(*texts)
        longest = max(longest, *map(len, texts))
    if "\0" in characters:
        raise InvalidInputError(
            f"{column.field.path} has a NUL character, which Minari's text can't hold. {_USE_NPZ}"
        )
    return spaces.Text(longest, min_length=0, charset="".join(sorted(characters)))


def _space(nest: Nest, texts: dict[Field, spaces.Text]) -> spaces.Space[Any]:
    """A table knows no bounds, so these are the dtypes' own."""
    if isinstance(nest, Branch):
        children = [_space(child, texts) for child in nest.children]
        if layout.is_keyed(nest):
            return spaces.Dict(dict(zip(child_names(nest), children, strict=True)))
        return spaces.Tuple(children)
    if nest in texts:
        return texts[nest]
    empty = to_box(nest, np.empty((0, *nest.shape), layout.stored_dtype(nest)))
    low, high = (0, 1) if empty.dtype == bool else (-np.inf, np.inf)
    if empty.dtype.kind in "iu":
        low, high = np.iinfo(empty.dtype).min, np.iinfo(empty.dtype).max
    return spaces.Box(low, high, empty.shape[1:], empty.dtype.type)


def _write_episode(group: Any, nests: dict[str, Nest], spool: Spool, episode: Episode) -> None:
    length, columns = episode.steps, iter(spool.columns)
    total_reward = np.zeros(length, np.float32)
    group.create_group("infos")
    for name, nest in nests.items():
        if not isinstance(nest, Field):
            group.create_group(name)
            continue
        rows = episode.rows(of_obs=name.startswith("observations"))
        array = to_box(nest, next(columns).read(rows))
        _write_array(group, name, array)
        if name.startswith(NESTED_REWARDS):
            with np.errstate(all="ignore"):
                total_reward += array.sum(axis=tuple(range(1, array.ndim)))
    if "rewards" not in nests:  # Minari's are one array
        _write_array(group, "rewards", total_reward)
    if spool.priorities:
        _write_array(group, PRIORITIES, spool.priorities.read(episode.rows()))
    endings = np.zeros(length, np.uint8)
    endings[-1] = episode.exported_ending
    _write_array(group, "terminations", endings & TERMINATED != 0)
    _write_array(group, "truncations", endings & TRUNCATED != 0)
    if episode.first_step:
        group.attrs["first_step"] = episode.first_step
    if not episode.ending:
        group.attrs["unfinished"] = True


def _write_array(group: Any, name: str, array: Array) -> None:
    array = padded(name, array)
    if not array.size:
        group[name] = array
        return
    if array.dtype == object:  # HDF5 has no checksums for strings
        group.create_dataset(name, data=array, dtype=h5py.string_dtype())
        return
    row_bytes = array[:1].nbytes
    group.create_dataset(
        name,
        data=array,
        chunks=(min(max(MIB // row_bytes, 1), len(array)), *array.shape[1:]),
        compression="lzf" if row_bytes >= MIN_ROW_BYTES else None,
        fletcher32=True,
    )
