"""Gymnasium spaces as nests of fields, and values in the shapes that Stable-Baselines3 uses."""

import math
from typing import Any

import numpy as np

from replay_client import InvalidInputError
from replay_common.arrays import DTYPE_ADVICE, Array, as_array
from replay_common.extras import needs_extra
from replay_common.fields import Field
from replay_common.nests import Branch, Nest, child_path, leaves, unflatten

with needs_extra("gymnasium"):
    from gymnasium import spaces

_DTYPE_ADVICE = (
    "In this buffer the spaces fix the dtypes of observations and actions, rewards are float32, "
    "and endings are bool"
)


def observation_nest(space: Any, path: str = "obs") -> Nest:
    if not isinstance(space, spaces.Dict):
        return _field(space, path)
    children = tuple(observation_nest(part, child_path(path, key)) for key, part in space.items())
    return Branch(path, "dict", tuple(space.keys()), children)


def action_field(space: Any) -> Field:
    field = _field(space, "action")
    # Even for a Box of integers, agents store fractions: their actions scaled to [-1, 1].
    if isinstance(space, spaces.Box) and field.dtype != "float16":
        return Field(field.path, "float32", field.shape)
    return field


def _field(space: Any, path: str) -> Field:
    kinds = spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete
    if not isinstance(space, kinds):
        raise InvalidInputError(
            f"{path}: expected a Gymnasium Box, Discrete, MultiBinary or MultiDiscrete space, or "
            f"for observations a Dict of them; got {space!r}"
        )
    return Field(path, np.dtype(space.dtype).name, tuple(map(int, space.shape or ())))


def column(field: Field, value: Any, n_envs: int) -> Array:
    """`value` as [n_envs, *field.shape]. Axes of length 1 may be missing, or spare.

    Actions may be flat, as the buffer gives them out.
    """
    array, shape = as_array(value, field.path), (n_envs, *field.shape)
    if array.shape != shape:
        flat = field.path == "action" and array.shape == (n_envs, math.prod(field.shape))
        if not flat and array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise InvalidInputError(
                f"{field.path}: expected shape {shape}, as the buffer has n_envs={n_envs}; "
                f"got {array.shape}"
            )
        array = array.reshape(shape)
    return conformed(field, array)


def conformed(field: Field, rows: Array) -> Array:
    try:
        return field.conform(rows, rows.shape[:1])
    except InvalidInputError as error:
        raise InvalidInputError(str(error).replace(DTYPE_ADVICE, _DTYPE_ADVICE)) from None


def columns(nest: Nest, value: Any, n_envs: int) -> list[Array]:
    return [column(field, leaf, n_envs) for field, leaf in leaves(nest, value)]


def as_sampled(nest: Nest, value: Any, index: Any = None) -> Any:
    """Drawn observations, or those at `index`, with an axis of length 1 for each scalar."""
    arrays = []
    for field, leaf in leaves(nest, value):
        picked = leaf if index is None else leaf[index]
        array = conformed(field, picked)  # others may have filled the table
        arrays.append(array if field.shape else array[:, None])
    return unflatten(nest, iter(arrays))
