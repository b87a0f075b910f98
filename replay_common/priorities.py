"""Which priorities a table takes."""

from typing import Any

import numpy as np

from replay_common.arrays import Array, as_array
from replay_common.errors import InvalidInputError

# Between these, no sum of masses overflows and no probability rounds to zero.
MIN_MASS, MAX_MASS = 1e-100, 1e190
_LARGEST = float(np.finfo(np.float64).max)


def max_priority(alpha: float) -> float:
    """The priority whose mass is MAX_MASS, or the largest float if that is less."""
    with np.errstate(over="ignore", divide="ignore"):
        return float(min(MAX_MASS ** np.divide(1, alpha), _LARGEST))


def checked_priorities(priorities: Any, count: int | None, of: str, most: float) -> Array:
    """The absolute values of `count` priorities, or of a scalar, checked, as a new array."""
    return np.abs(signed_priorities(priorities, count, of, most))


def signed_priorities(priorities: Any, count: int | None, of: str, most: float = _LARGEST) -> Array:
    """The same with their signs, as a queue takes them."""
    given = as_array(priorities, "priorities")
    if given.dtype.kind == "c":
        raise InvalidInputError(f"priorities must be real numbers; got {given.dtype}")
    if count is None and given.size != 1:
        raise InvalidInputError(f"priority: expected one number, got shape {given.shape}")
    if count is not None and given.shape not in ((count,), (count, 1)):
        raise InvalidInputError(
            f"expected one priority for each of {count:,} {of}, got shape {given.shape}"
        )
    values: Array = given.astype(np.float64).reshape(-1)
    # These are quicker than `min` and `max`, and find a NaN too.
    if values.size and not -most <= values[values.argmin()] <= values[values.argmax()] <= most:
        position = int(np.argmin(np.abs(values) <= most))
        bound = f", at most {most:.3g}" if np.isfinite(values[position]) else ""
        raise InvalidInputError(
            f"the priority at position {position} is {given.flat[position]}: "
            f"priorities must be finite{bound}"
        )
    return values
