"""What a learner draws."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replay_client.limits import real_number, whole_number


@dataclass(frozen=True, eq=False)
class Batch:
    data: Any
    """As nested as it went in, or a view's dict."""
    keys: NDArray[np.int64]
    """For `update_priorities`."""
    probabilities: Any
    """float64: each item's true chance per draw, over the whole cluster."""
    weights: Any
    """float32: `probabilities ** -beta`, over the batch's largest."""


class Anneal:
    """A `beta` that moves from `start` to `end` in `steps` batches, and stays there."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        self._start = real_number("start", start, 0, 1)
        self._end = real_number("end", end, 0, 1)
        self._steps = whole_number("steps", steps, 1)
        self._count = 0

    @property
    def value(self) -> float:
        """The next batch's beta."""
        return self._start + (self._end - self._start) * min(self._count / self._steps, 1)

    def _advance(self) -> float:
        value = self.value
        self._count += 1
        return value

    def __repr__(self) -> str:
        return f"Anneal({self._start}, {self._end}, {self._steps})"
