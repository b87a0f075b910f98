"""The replay ratio: how many steps may be drawn for each one that is inserted."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    """It is false if the table holds no ratio."""

    samples_per_insert: float
    tolerance: float
    min_size: int

    def __bool__(self) -> bool:
        return self.samples_per_insert > 0

    def __str__(self) -> str:
        return f"samples_per_insert={self.samples_per_insert:g} (tolerance {self.tolerance:,g})"

    def lead(self, inserted: int, sampled: int) -> float:
        """By how many drawn steps the inserts are ahead."""
        return (inserted - self.min_size) * self.samples_per_insert - sampled

    def why_inserts_wait(self, lead: float) -> str | None:
        if not self or lead <= self.tolerance:
            return None
        missing = math.ceil(lead - self.tolerance)
        return f"inserts wait until learners draw {missing:,} more steps, to hold {self}"

    def why_draws_wait(self, lead: float) -> str | None:
        if not self or lead >= -self.tolerance:
            return None
        missing = math.ceil((-lead - self.tolerance) / self.samples_per_insert)
        return f"needs {missing:,} more inserts: draws are {-lead:,.0f} steps ahead of {self}"
