"""An environment's info dicts as JSON text, so that no pickle goes to a server or comes from one.

What JSON lacks is an object with one key, which names the type.
"""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replay_client import InvalidInputError
from replay_common.arrays import Array
from replay_common.nests import child_path


def to_texts(infos: Any, n_envs: int) -> Array:
    if not isinstance(infos, list | tuple | np.ndarray) or len(infos) != n_envs:
        raise InvalidInputError(
            f"infos: copy_info_dict needs a dict for each of {n_envs} environments; "
            f"got {infos!r:.200}"
        )
    texts = [json.dumps(_plain(info, f"infos[{n}]")) for n, info in enumerate(infos)]
    return np.array(texts, object)


def from_texts(texts: Array) -> Array:
    """An array of dicts, as Stable-Baselines3 gives to `compute_reward`."""
    return np.array(json.loads(f"[{','.join(texts)}]", object_hook=_restored), object)


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        array = np.asarray(value)
        parts = [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]
        return {"array" if isinstance(value, np.ndarray) else "scalar": parts}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        pairs = value.items()
        return {"dict": [[_plain(k, path), _plain(v, child_path(path, k))] for k, v in pairs]}
    if isinstance(value, list | tuple):
        items = [_plain(each, child_path(path, n)) for n, each in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise InvalidInputError(
        f"{path}: copy_info_dict stores numbers, text, None, NumPy arrays of numbers or text, and "
        f"dicts, lists and tuples of those; got {type(value).__name__}. Convert it or leave it "
        f"out, in a wrapper of the environment"
    )


def _array(parts: list[Any]) -> Array:
    dtype, shape, data = parts
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()


_TYPES: dict[str, Callable[[list[Any]], Any]] = {
    "array": _array,
    "scalar": lambda parts: _array(parts)[()],
    "dict": dict,
    "tuple": tuple,
}


def _restored(tagged: dict[str, Any]) -> Any:
    [(name, parts)] = tagged.items()
    return _TYPES[name](parts)
