"""Statistics of each field, gathered a page at a time."""

import math
from dataclasses import dataclass

import numpy as np

from replay_client.reading import Page
from replay_common.arrays import Array

_PIECE = 1 << 16  # values that are widened to float64 at once


@dataclass
class Summary:
    """`least`, `most`, `mean` and `std` are of the finite values, which `count` counts."""

    count: int = 0
    nans: int = 0
    infinities: int = 0
    least: float = math.inf
    most: float = -math.inf
    mean: float = 0
    _squares: float = 0  # the sum of squared distances from the mean

    @property
    def std(self) -> float:
        return math.sqrt(self._squares / self.count)

    def add(self, values: Array) -> None:
        flat = values.reshape(-1)
        with np.errstate(all="ignore"):  # squares of values near float64's limit come out as inf
            for start in range(0, len(flat), _PIECE):
                self._add_piece(flat[start : start + _PIECE])

    def _add_piece(self, values: Array) -> None:
        if values.dtype.kind == "c":
            values = np.abs(values.astype(np.complex128))
        if values.dtype.kind not in "biu":  # integers stay as they are, for exact extremes
            values = values.astype(np.float64)
            self.nans += int(np.isnan(values).sum())
            self.infinities += int(np.isinf(values).sum())
            values = values[np.isfinite(values)]
        if not len(values):
            return
        self.least = min(self.least, values.min().item())
        self.most = max(self.most, values.max().item())
        # Chan's formula joins the mean and variance of these values to those so far.
        weight = len(values) / (self.count + len(values))
        shift = float(values.mean()) - self.mean
        self._squares += float(values.var()) * len(values) + self.count * weight * shift * shift
        self.mean += shift * weight
        self.count += len(values)


def rows_of(page: Page) -> list[Array]:
    """Each field's rows, less those observations that the next run brings again."""
    columns, runs = page.steps.columns, page.steps.runs
    if runs is not None:
        for number in range(page.schema.obs_fields):
            repeated = (page.steps.first_rows(number) + runs["length"])[runs["ending"] == 0]
            columns[number] = np.delete(columns[number], repeated, axis=0)
    return columns
