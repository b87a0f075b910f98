"""Where each field of an episode goes in a Minari dataset, and in which form."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.fields import Field
from replay_common.nests import Branch, Nest
from replay_common.schema import Schema
from replay_server.tools.datasets import layout

MANIFEST = "replay_server"  # a key in the dataset's metadata
PRIORITIES = "infos/priorities"
NESTED_REWARDS = "infos/rewards"

# An episode: each array's place, such as "observations/camera", and a call that reads the array.
Stored = dict[str, Callable[[], Array]]


def child_names(branch: Branch) -> list[str]:
    if layout.is_keyed(branch):
        return layout.safe_names(branch.keys)
    return [f"_index_{number}" for number in range(len(branch.children))]


def places(schema: Schema) -> Iterator[tuple[str, Nest]]:
    """Every group and array within an episode: parents first, and fields in the schema's order."""
    roots = {
        "obs": "observations",
        "action": "actions",
        "reward": "rewards" if isinstance(schema.parts["reward"], Field) else NESTED_REWARDS,
        "extras": "infos/extras",
    }
    for part, nest in schema.parts.items():
        yield from _below(roots[part], nest)


def _below(name: str, nest: Nest) -> Iterator[tuple[str, Nest]]:
    yield name, nest
    if isinstance(nest, Branch):
        for child_name, child in zip(child_names(nest), nest.children, strict=True):
            yield from _below(f"{name}/{child_name}", child)


def padded(place: str, array: Array) -> Array:
    """Minari's infos have a row for each observation, which is one more than there are steps.

    A reward goes with the observation that came with it, and the rest with the one acted on.
    """
    if not place.startswith("infos/"):
        return array
    zeros = np.full_like(array[:1], "" if array.dtype == object else 0)
    return np.concatenate([zeros, array] if place.startswith(NESTED_REWARDS) else [array, zeros])


def unpadded(place: str, array: Array, steps: int) -> Array:
    if not place.startswith("infos/") or len(array) == steps:  # older exports have no padding
        return array
    return array[1:] if place.startswith(NESTED_REWARDS) else array[:-1]


def to_box(field: Field, array: Array) -> Array:
    """A `Box` has no complex numbers, and Minari's JSON loses the axes after an empty one."""
    if field.dtype.startswith("complex"):
        array = array[..., np.newaxis].view(array.real.dtype)
    return array if field.row_bytes or field.varies else array.reshape(len(array), 0)


def from_box(field: Field, array: Array) -> Any:
    if not field.row_bytes and not array.size:
        array = np.empty((len(array), *field.shape), layout.stored_dtype(field))
    elif field.dtype.startswith("complex") and array.shape[1:] == (*field.shape, 2):
        whole = np.dtype(field.dtype)
        array = np.ascontiguousarray(array, np.finfo(whole).dtype).view(whole)[..., 0]
    return layout.from_stored(field, array)
