"""Finds each episode's arrays in Minari's HDF5 format.

Minari's own reader takes the raw images of its older releases for JPEGs.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from replay_common.arrays import Array
from replay_common.extras import needs_extra
from replay_server.tools.datasets.minari_layout import Stored

with needs_extra("minari"):
    import h5py

_PER_OPENING = 64  # episodes; an open HDF5 file keeps much of what was read in memory


def episodes(folder: Path, count: int) -> Iterator[Stored]:
    for first in range(0, count, _PER_OPENING):
        with h5py.File(folder / "main_data.hdf5", "r") as file:
            for number in range(count)[first : first + _PER_OPENING]:
                yield dict(_arrays(file[f"episode_{number}"], ""))


def _arrays(group: Any, prefix: str) -> Iterator[tuple[str, Callable[[], Array]]]:
    for name, child in group.items():
        if isinstance(child, h5py.Group):
            yield from _arrays(child, f"{prefix}{name}/")
        else:
            is_text = h5py.check_string_dtype(child.dtype)
            values = child.asstr("utf-8") if is_text else child
            yield prefix + name, functools.partial(values.__getitem__, ())
