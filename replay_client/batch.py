"""What a learner draws."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from replay_common.limits import real_number, whole_number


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
    tables = cast(Any, None)  # A field only of a mixture's batch: users unpack the other four.

    def to_torch(self, device: Any = "cpu") -> "Batch":
        """A new batch of tensors, with the same nesting and dtypes. Its keys stay in NumPy.

        On the CPU they share this batch's memory. A copy to a GPU is pinned, and does not block.
        """
        from replay_client.integrations.torch import to_torch

        return self._with(*to_torch((self.data, self.probabilities, self.weights), device))

    def pin_memory(self) -> "Batch":
        """What a `DataLoader` with `pin_memory=True` calls."""
        from replay_client.integrations.torch import pinned

        return self._with(*pinned((self.data, self.probabilities, self.weights)))

    def _with(self, data: Any, probabilities: Any, weights: Any) -> "Batch":
        return Batch(data, self.keys, probabilities, weights)


@dataclass(frozen=True, eq=False)
class MixedBatch(Batch):
    tables: Any
    """The name of each row's table. It stays in NumPy, as the keys do."""

    def _with(self, data: Any, probabilities: Any, weights: Any) -> Batch:
        return MixedBatch(data, self.keys, probabilities, weights, self.tables)


# Lightning moves a batch to its device by setting the fields of a copy. The class is still declared
# frozen, since a user's frozen dataclass can inherit from no other kind.
del Batch.__setattr__, MixedBatch.__setattr__


class Anneal:
    """A `beta` that moves from `start` to `end` in `steps` batches, and stays there."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        self._start = real_number("start", start, 0, 1)
        self._end = real_number("end", end, 0, 1)
        self._steps = whole_number("steps", steps, 1)
        self._count: Any = 0  # an int, or a tensor that a DataLoader's workers share

    @property
    def value(self) -> float:
        """The next batch's beta."""
        return self._start + (self._end - self._start) * min(int(self._count) / self._steps, 1)

    def _advance(self) -> float:
        value = self.value
        self._count += 1
        return value

    def __repr__(self) -> str:
        return f"Anneal({self._start}, {self._end}, {self._steps})"
