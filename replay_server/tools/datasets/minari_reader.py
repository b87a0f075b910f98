"""Reads a Minari dataset from its folder: Minari's remotes are never asked."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import InvalidInputError
from replay_common.extras import needs_extra
from replay_common.fields import Field
from replay_common.nests import unflatten
from replay_common.schema import Schema
from replay_server.tools.datasets import layout, minari_hdf5
from replay_server.tools.datasets.dataset import Dataset, Portion, parsing
from replay_server.tools.datasets.minari_layout import (
    MANIFEST,
    PRIORITIES,
    Stored,
    from_box,
    places,
    unpadded,
)
from replay_server.tools.wording import amount, counted

with needs_extra("minari"):
    from gymnasium import spaces
    from minari.dataset.minari_storage import MinariStorage
    from PIL import Image

_Spaces = dict[str, spaces.Space[Any]]  # of "observations" and "actions"
_JPEG_START = b"\xff\xd8\xff"


def read(folder: Path) -> Dataset:
    """`folder` is the one that holds metadata.json."""
    with parsing("metadata.json"):
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InvalidInputError(
                "it lacks observation_space or action_space, and to find them Minari would run "
                "code that the dataset names. If you trust it, load it and save it again"
            )
        episodes = limits.whole_number("total_episodes", metadata["total_episodes"], 0)
        steps = limits.whole_number("total_steps", metadata["total_steps"], 0)
        schema = layout.read_manifest(metadata[MANIFEST]) if MANIFEST in metadata else None
        fields = {} if schema is None else _fields(schema)
    with parsing("the dataset"):
        storage = MinariStorage.read(folder)
        roots = {"observations": storage.observation_space, "actions": storage.action_space}
        stored = _episodes(folder, episodes, storage.FORMAT, roots)
    left_out: set[str] = set()

    def portions() -> Iterator[Portion]:
        found = 0
        for number in range(episodes):
            with parsing(name := f"episode {number}"):
                arrays = next(stored)
                portion = _piece(name, arrays, roots, schema, fields)
            left_out.update(place for place in arrays if place.startswith("infos/"))
            found += portion.steps
            yield portion
        if found != steps:
            raise InvalidInputError(
                f"it is damaged: metadata.json counts {counted(steps, 'step')}, "
                f"but it holds {amount(found, episodes)}"
            )

    return Dataset(True, steps, portions(), left_out)


def _episodes(folder: Path, count: int, kind: str, roots: _Spaces) -> Iterator[Stored]:
    if kind == "hdf5":
        return minari_hdf5.episodes(folder, count)
    from replay_server.tools.datasets import minari_arrow  # only these formats need pyarrow

    return minari_arrow.episodes(folder, count, kind, roots)


def _fields(schema: Schema) -> dict[str, Field]:
    return {name: nest for name, nest in places(schema) if isinstance(nest, Field)}


def _piece(
    name: str, stored: Stored, roots: _Spaces, schema: Schema | None, fields: dict[str, Field]
) -> Portion:
    """Takes what it uses out of `stored`. Only our own exports have a `schema`."""
    data: dict[str, Any] = {}
    for part, place in ("terminated", "terminations"), ("truncated", "truncations"):
        data[part] = flags = _take(stored, place)
        if (early := np.flatnonzero(flags[:-1])).size:
            raise InvalidInputError(
                f"{place} is true at step {early[0]} of {len(flags)}, but a table's "
                f"episodes end only at their last step: save the dataset again with the episode "
                f"split there, or with that flag cleared"
            )
    steps = len(flags)
    if schema is None:
        obs, action = (_nested(stored, place, space) for place, space in roots.items())
        data.update(obs=obs, action=action, reward=_take(stored, "rewards"))
        return Portion(name, steps, data, None)

    def exported(place: str) -> Array:
        return unpadded(place, _take(stored, place), steps)

    values = (from_box(field, exported(place)) for place, field in fields.items())
    data.update({part: unflatten(nest, values) for part, nest in schema.parts.items()})
    return Portion(name, steps, data, exported(PRIORITIES) if PRIORITIES in stored else None)


def _take(stored: Stored, place: str) -> Array:
    if place not in stored:
        raise InvalidInputError(f"it lacks {place!r}")
    return stored.pop(place)()


def _nested(stored: Stored, place: str, space: spaces.Space[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(stored, f"{place}/{key}", part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(stored, f"{place}/_index_{n}", part) for n, part in enumerate(space))
    array, shape = _take(stored, place), space.shape or ()
    # The metadata can't say which arrays hold JPEGs: each release has had a rule of its own.
    if array.shape[1:] != shape and bytes(np.asarray(array[0]).data).startswith(_JPEG_START):
        return np.stack([_decoded(bytes(jpeg), place, shape) for jpeg in array])
    return array


def _decoded(jpeg: bytes, place: str, shape: tuple[int, ...]) -> Array:
    image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
    found = (image.height, image.width, len(image.getbands()))
    if found != (*shape, 1, 1)[:3]:  # a grey picture's space has no axis of channels
        raise InvalidInputError(f"{place}: its space has shape {shape}, and a JPEG in it {found}")
    return np.asarray(image).reshape(shape)
