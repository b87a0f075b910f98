"""Reads a Minari dataset from its folder: Minari's remotes are never asked."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replay_client import limits
from replay_client.data.arrays import as_array
from replay_client.data.schema import Field, Schema, child_path, unflatten
from replay_client.errors import InvalidInputError
from replay_client.integrations._extras import needs_extra
from replay_server.datasets import layout
from replay_server.datasets.minari_layout import MANIFEST, PRIORITIES, from_box, places
from replay_server.datasets.source import Piece, Source, reading
from replay_server.datasets.wording import amount, counted

with needs_extra("minari"):
    import h5py  # noqa: F401 (Minari's storage imports these two later)
    import PIL  # noqa: F401
    from gymnasium import spaces
    from minari.dataset.minari_storage import MinariStorage

_PER_OPENING = 64  # episodes; an open HDF5 file keeps much of what was read in memory


def read(path: Path) -> Source:
    folder = next(
        (each for each in (path / "data", path) if (each / "metadata.json").exists()), None
    )
    if folder is None:
        raise InvalidInputError("it is no Minari dataset, as it has no data/metadata.json")
    with reading("metadata.json"):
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
    with reading("the dataset"):
        storage = MinariStorage.read(folder)
    _refuse_text(storage.observation_space, "observation_space")
    _refuse_text(storage.action_space, "action_space")
    stored = (
        episode
        for first in range(0, episodes, _PER_OPENING)
        for episode in storage.get_episodes(range(episodes)[first : first + _PER_OPENING])
    )
    left_out: set[str] = set()

    def pieces() -> Iterator[Piece]:
        found = 0
        for number in range(episodes):
            with reading(name := f"episode {number}"):
                piece = _piece(name, next(stored), schema, fields, left_out)
            found += piece.steps
            yield piece
        if found != steps:
            raise InvalidInputError(
                f"it is damaged: metadata.json counts {counted(steps, 'step')}, "
                f"but it holds {amount(found, episodes)}"
            )

    return Source(steps, pieces(), left_out)


def _refuse_text(space: spaces.Space[Any], path: str) -> None:
    if isinstance(space, spaces.Text):
        raise InvalidInputError(
            f"{path} is a Text space, and a table holds only numbers and bools: save the dataset "
            f"again without it, or with the text as numbers"
        )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _refuse_text(part, child_path(path, key))


def _fields(schema: Schema) -> dict[str, Field]:
    return {name: nest for name, nest in places(schema) if isinstance(nest, Field)}


def _piece(
    name: str,
    stored: dict[str, Any],
    schema: Schema | None,
    fields: dict[str, Field],
    left_out: set[str],
) -> Piece:
    """Without a `schema` the dataset was not exported here, and is nested as its spaces are."""
    for flags in ("terminations", "truncations"):
        if (early := np.flatnonzero(stored[flags][:-1])).size:
            raise InvalidInputError(
                f"{flags} is true at step {early[0]} of {len(stored[flags])}, but a table's "
                f"episodes end only at their last step: save the dataset again with the episode "
                f"split there, or with that flag cleared"
            )
    data = {"terminated": stored["terminations"], "truncated": stored["truncations"]}
    arrays, priorities = dict(_flat(stored)), None
    if schema is None:
        data.update(obs=stored["observations"], action=stored["actions"], reward=stored["rewards"])
    else:
        if missing := [place for place in fields if place not in arrays]:
            raise InvalidInputError(f"it lacks {missing}")
        values = (from_box(each, as_array(arrays.pop(at), at)) for at, each in fields.items())
        data.update({part: unflatten(nest, values) for part, nest in schema.parts.items()})
        priorities = arrays.pop(PRIORITIES, None)
    left_out.update(place for place in arrays if place.startswith("infos/"))
    return Piece(name, len(stored["terminations"]), data, priorities)


def _flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Arrays by their places in the file."""
    if isinstance(value, tuple):
        value = {f"_index_{number}": child for number, child in enumerate(value)}
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _flat(child, f"{prefix}{key}/")
    else:
        yield prefix[:-1], value
