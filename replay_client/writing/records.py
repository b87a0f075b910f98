"""Small steps without nesting, which are the commonest, are each copied as one record of bytes.

That takes about half the time of a copy for each field.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_common.arrays import Rows, dtype_named
from replay_common.chunks import MIN_ROW_BYTES
from replay_common.fields import Copies, Field
from replay_common.schema import Schema

Pack = Callable[[int, float, Any, Any, Any], bytes]  # an ending, a priority, obs, action and reward
_HEAD = "<Bd"
_HEAD_BYTES = struct.calcsize(_HEAD)


def suits(schema: Schema) -> bool:
    is_flat = [type(part) for part in schema.parts.values()] == [Field] * 3
    return is_flat and schema.row_bytes < MIN_ROW_BYTES


def packer(schema: Schema) -> Pack:
    """It accepts and refuses exactly what the fields' copiers do."""
    obs_field, action_field, reward_field = schema.fields
    copy_obs, copy_action, copy_reward = (field.copier() for field in schema.fields)
    obs_code, action_code, reward_code = (f"{field.row_bytes}s" for field in schema.fields)
    of_copies, with_array, with_scalar = (
        struct.Struct(_HEAD + obs_code + rest).pack
        for rest in (
            action_code + reward_code,
            action_code + reward_field.struct_code,
            action_field.struct_code + reward_field.struct_code,
        )
    )
    obs_dtype, obs_shape = dtype_named(obs_field.dtype), obs_field.shape
    action_dtype, action_shape = dtype_named(action_field.dtype), action_field.shape
    actions, rewards, ndarray = action_field.struct_types, reward_field.struct_types, np.ndarray

    def pack(ending: int, priority: float, obs: Any, action: Any, reward: Any) -> bytes:
        is_usual = type(obs) is ndarray and obs.dtype is obs_dtype and obs.shape == obs_shape
        if is_usual and type(reward) in rewards and reward == reward:
            try:
                if type(action) is ndarray:
                    if action.dtype is action_dtype and action.shape == action_shape:
                        return with_array(ending, priority, obs.tobytes(), action.tobytes(), reward)
                elif type(action) in actions and action == action:
                    return with_scalar(ending, priority, obs.tobytes(), action, reward)
            except (struct.error, OverflowError):
                pass
        copies: Copies = []
        copy_obs(obs, copies)
        copy_action(action, copies)
        copy_reward(reward, copies)
        return of_copies(ending, priority, *copies)

    return pack


def ending_and_obs(schema: Schema, record: bytes) -> tuple[int, Copies]:
    return record[0], [record[_HEAD_BYTES : _HEAD_BYTES + schema.fields[0].row_bytes]]


def columns(schema: Schema, records: list[bytes]) -> list[Rows]:
    """Those of the priorities, and of each field."""
    rows = np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1)
    edges = np.cumsum([1, _HEAD_BYTES - 1, *(field.row_bytes for field in schema.fields)])
    return np.split(rows, edges, axis=1)[1:-1]
