"""What checkpoints and changes cost a large table that is being written and drawn from."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.contenders.ours import TABLE, Ours
from benchmarks.markdown import figure, table
from benchmarks.studies import Part
from benchmarks.studies.durability import LARGE_TABLE_STEPS, confirmed_episodes
from benchmarks.studies.load import actors_writing, after, sample_waits
from benchmarks.tapes import Array, vector_tape
from benchmarks.targets import Target
from benchmarks.workloads import WORKLOADS
from replay_client import Admin


def run() -> Iterator[Part]:
    with tempfile.TemporaryDirectory() as data_dir:
        workload = WORKLOADS["vector-prioritized"]
        ours = Ours(workload, vector_tape(), LARGE_TABLE_STEPS, data_dir=data_dir)
        with ours.resources, Admin(ours.address) as admin:
            ours.fill()
            ours.learner.sample(TABLE, 1)  # a view's first draw builds its index
            size, before = admin.info(TABLE).bytes, _room(Path(data_dir))
            admin.checkpoint("idle")
            added = (_room(Path(data_dir)) - before) / size
            with actors_writing(ours, 1, confirmed_episodes):
                sample_waits(ours, until=after(5))  # so that there are new steps to save
                seconds, waits = _while_drawing(ours, lambda: admin.checkpoint("busy"))
            yield [
                Target(
                    f"Longest wait of a draw during a checkpoint of {figure(size / 1e9)} GB",
                    f"{figure(waits.max())} ms (median {figure(np.median(waits))}, "
                    f"of {len(waits):,} in {figure(seconds)} s)",
                    "at most 100 ms",
                    waits.max() <= 100,
                ),
                Target(
                    "Room that a checkpoint adds, over the table's bytes",
                    f"{added:.3f}",
                    "at most 0.1",
                    added <= 0.1,
                ),
            ]
            keys = ours.learner.sample(TABLE, 1).keys
            changes: dict[str, Callable[[], object]] = {
                "`remove_checkpoint`": lambda: admin.remove_checkpoint("idle"),
                "`delete`, of one episode": lambda: admin.delete(TABLE, keys),
                "`alter`, of `alpha`": lambda: admin.alter(TABLE, alpha=0.5),
                "`alter`, of `capacity`": lambda: admin.alter(
                    TABLE, capacity=2 * LARGE_TABLE_STEPS
                ),
            }
            rows = []
            for name, change in changes.items():
                seconds, waits = _while_drawing(ours, change)
                rows.append([name, figure(seconds), figure(waits.max())])
                ours.learner.sample(TABLE, 1)
            yield table(["Change", "Seconds", "Longest wait of a draw, ms"], rows)


def _while_drawing(ours: Ours, work: Callable[[], object]) -> tuple[float, Array]:
    """The seconds that the work takes, and the waits of draws until just after it."""

    def timed() -> float:
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        time.sleep(0.1)
        return seconds

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(timed)
        waits = sample_waits(ours, until=working.done)
        return working.result(), waits


def _room(folder: Path) -> int:
    """A file with several names counts once."""
    stats = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in stats}.values())
