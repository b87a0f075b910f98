"""What goes through a queue in a race, and the proof that it came out."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.checks import WrongResultError
from benchmarks.tapes import Array, Columns

# More than a queue ever holds, so that no value comes again while the server still has it.
POOL = 1_280


@dataclass(frozen=True)
class Cargo:
    """The first entry of a group's first field is its number in the pool."""

    title: str
    unit: str
    fields: dict[str, tuple[str, tuple[int, ...]]]  # the dtype and the shape, of one group
    take: int  # groups
    rows: int  # in a group
    journal: bool

    def pool(self) -> Columns:
        """Random bytes, which no one can compress."""
        random, pool = np.random.default_rng(0), {}
        for name, (dtype, shape) in self.fields.items():
            size = (POOL, *shape[:-1], shape[-1] * np.dtype(dtype).itemsize)
            pool[name] = random.integers(2 if dtype == "bool" else 256, size=size, dtype="u1")
            pool[name] = pool[name].view(dtype)
        self.numbers(pool)[:] = np.arange(POOL)
        return pool

    def numbers(self, data: Columns) -> Array:
        name, (_, shape) = next(iter(self.fields.items()))
        return data[name].reshape(-1)[:: int(np.prod(shape))]


ROLLOUTS = Cargo(
    "Groups of 8 rollouts of 10 kB, 16 a take, with the journal",
    "rollout",
    {"tokens": ("int32", (8, 1_250)), "logprobs": ("float32", (8, 1_250))},
    take=16,
    rows=8,
    journal=True,
)
UNROLLS = Cargo(
    "Unrolls of 20 vector steps, 32 a take",
    "unroll",
    {
        "reward": ("float32", (20,)),
        "obs": ("float32", (20, 17)),
        "action": ("float32", (20, 6)),
        "terminated": ("bool", (20,)),
    },
    take=32,
    rows=1,
    journal=False,
)


def check_order(taken: Any, expected: Any) -> None:
    if not np.array_equal(taken, expected):
        raise WrongResultError("the groups did not come out once each and in order")


def check_bytes(taken: Columns, expected: Columns) -> None:
    """By bytes, since random floats include NaN."""
    for name, column in expected.items():
        if taken[name].dtype != column.dtype or taken[name].tobytes() != column.tobytes():
            raise WrongResultError(f"the {name} taken is not the {name} inserted")
