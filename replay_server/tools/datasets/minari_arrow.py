"""Finds each episode's arrays in Minari's Arrow and Parquet formats.

Minari's own reader splits an episode of over 32,767 steps, and fails on a one-dimensional info.
"""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset
from gymnasium import spaces

from replay_common.arrays import Array
from replay_server.tools.datasets.minari_layout import Stored


def episodes(folder: Path, count: int, kind: str, roots: dict[str, Any]) -> Iterator[Stored]:
    for number in range(count):
        home = folder / str(number)
        steps = json.loads((home / "metadata.json").read_text())["total_steps"]
        files = pyarrow.dataset.dataset(home, format=kind, ignore_prefixes=["_", ".", "metadata"])
        table = files.to_table()
        table.validate(full=True)
        if len(table) != steps + 1:
            raise ValueError(f"{steps:,} steps need {steps + 1:,} rows, and it has {len(table):,}")
        stored: Stored = {}
        for name in table.column_names:
            # Only observations and infos have a use for the last row.
            column = table[name] if name in ("observations", "infos") else table[name][:-1]
            stored.update(_arrays(column, name, roots.get(name)))
        yield stored


def _arrays(column: Any, place: str, space: Any) -> Iterator[tuple[str, Callable[[], Array]]]:
    if not pa.types.is_struct(column.type):
        yield place, functools.partial(_to_numpy, column, space)
        return
    for field, child in zip(column.type, column.flatten(), strict=True):
        if isinstance(space, spaces.Tuple):
            yield from _arrays(child, f"{place}/_index_{field.name}", space[int(field.name)])
        else:
            part = None if space is None else space[field.name]
            yield from _arrays(child, f"{place}/{field.name}", part)


def _to_numpy(column: Any, space: Any) -> Array:
    if pa.types.is_binary(column.type):  # JPEGs
        return np.asarray(column)
    chunks = column.chunks
    while pa.types.is_nested(chunks[0].type):
        chunks = [chunk.flatten() for chunk in chunks]
    if any(chunk.null_count for chunk in chunks):
        raise ValueError("some of its values are missing")
    values: Array = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    if space is None or isinstance(space, spaces.Text):
        return values
    return values.reshape(len(column), *space.shape).astype(space.dtype, copy=False)
