"""What is measured, and the targets."""

from dataclasses import dataclass
from typing import Literal

SEQUENCE_LENGTH = 80
SEQUENCE_PERIOD = 40
INSERT_BATCH = 1_024
TABLE_STEPS = 1_000_000  # A smaller table has too much overhead for the targets of memory.
LEEWAY = 0.1  # how much slower, or larger, than the released commit a row may be


@dataclass(frozen=True)
class Workload:
    title: str
    tape: Literal["vector", "atari"]
    job: Literal["write_steps", "write_batches", "draw", "memory"]
    must_reach: float  # times Reverb's rate or, for memory, bytes per step
    goal: float
    prioritized: bool = False  # every draw is then followed by an update
    sequences: bool = False
    prefetch: int = 4  # 0 stands for blocking calls
    cpprb_targets: tuple[float, float] | None = None  # must reach and goal, times cpprb's rate

    @property
    def writes(self) -> bool:
        return self.job in ("write_steps", "write_batches")

    @property
    def frame_stack(self) -> int:
        return 4 if self.tape == "atari" else 1

    @property
    def batch_size(self) -> int:
        return 256 if self.tape == "vector" else 64 if self.sequences else 512


WORKLOADS = {
    "vector-steps": Workload("Vector, written step by step", "vector", "write_steps", 20, 40),
    "vector-batches": Workload(
        "Vector, written 1,024 at a time", "vector", "write_batches", 250, 600
    ),
    "vector-uniform": Workload("Vector, uniform draws", "vector", "draw", 100, 300, prefetch=16),
    "vector-prioritized": Workload(
        "Vector, prioritized draws and updates",
        "vector",
        "draw",
        50,
        150,
        prioritized=True,
        prefetch=16,
        cpprb_targets=(3.5, 8),
    ),
    "vector-blocking": Workload(
        "Vector, prioritized, by blocking calls",
        "vector",
        "draw",
        10,
        30,
        prioritized=True,
        prefetch=0,
    ),
    "vector-memory": Workload("Vector step", "vector", "memory", 155, 120, prioritized=True),
    "atari-steps": Workload("Atari, written step by step", "atari", "write_steps", 4, 10),
    "atari-stacks": Workload(
        "Atari, prioritized stacks and updates", "atari", "draw", 3.5, 10, prioritized=True
    ),
    "atari-sequences": Workload("Atari, sequences", "atari", "draw", 2, 4, sequences=True),
    "atari-memory": Workload("Atari step", "atari", "memory", 420, 200, prioritized=True),
}
