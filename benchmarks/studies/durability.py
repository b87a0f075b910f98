"""What `data_dir` costs. The files go to the temporary directory, so set TMPDIR to pick a disk."""

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.checks import check_count, check_transitions
from benchmarks.contenders.ours import TABLE, Ours
from benchmarks.markdown import figure
from benchmarks.race import race
from benchmarks.studies import Part
from benchmarks.studies.load import actors_writing, sample_waits
from benchmarks.tapes import Tape, vector_tape
from benchmarks.targets import Target
from benchmarks.trial import Entry
from benchmarks.workloads import WORKLOADS
from replay_client import Actor
from replay_server.storage.layout import SNAPSHOT

# Small steps are the hard case: a snapshot's work grows with their number.
LARGE_TABLE_STEPS = 2_000_000_000 // 97  # 2 GB, in steps of 97 bytes


def run() -> Iterator[Part]:
    yield [_journal(), *_large_table()]
    yield "The restore includes starting the process, and reads files that may still be cached.\n"


def _journal() -> Target:
    with tempfile.TemporaryDirectory() as data_dir:
        options = [{}, {"data_dir": data_dir}]
        entries = [Entry("ours", WORKLOADS["vector-batches"], 10**6, each) for each in options]
        plain, journalled = race(entries, rounds=5, seconds=1)
        if not any(Path(data_dir).iterdir()):
            raise RuntimeError("the server wrote nothing to its data_dir")
    kept = journalled.rate / plain.rate
    return Target(
        "Speed of batched inserts, with the journal over without",
        f"{figure(kept)} ({figure(journalled.rate)}/s and {figure(plain.rate)}/s)",
        "at least 0.5",
        kept >= 0.5,
    )


def _large_table() -> Iterator[Target]:
    workload, tape = WORKLOADS["vector-prioritized"], vector_tape()
    with tempfile.TemporaryDirectory() as data_dir:
        ours = Ours(workload, tape, LARGE_TABLE_STEPS, data_dir=data_dir)
        with ours.resources:
            ours.fill()
            ours.learner.sample(TABLE, 1)  # a view's first draw builds its index
            with actors_writing(ours, 1, confirmed_episodes):
                waits = sample_waits(ours, until=_two_more_snapshots(Path(data_dir)))
            before = ours.learner.info(TABLE)
        yield Target(
            f"Longest wait of a draw over two snapshots of a {figure(before.bytes / 1e9)} GB table",
            f"{figure(waits.max())} ms (median {figure(np.median(waits))}, of {len(waits):,})",
            "at most 100 ms",
            waits.max() <= 100,
        )

        start = time.perf_counter()
        ours = Ours(workload, tape, LARGE_TABLE_STEPS, data_dir=data_dir)
        with ours.resources:
            restored = ours.learner.info(TABLE)
            seconds = time.perf_counter() - start
            check_count(before.inserted, restored.inserted)
            check_count(before.size, restored.size)
            check_transitions(tape, ours.learner.sample(TABLE, 4096).data, 4096, frame_stack=1)
        speed = before.bytes / 1e6 / seconds
        measured = f"{figure(speed)} MB/s ({figure(seconds)} s)"
        yield Target("Restoring that table", measured, "at least 200 MB/s", speed >= 200)


def _two_more_snapshots(data_dir: Path) -> Callable[[], bool]:
    """The first may be under way already, but the second is seen from start to end.

    It asks the shard nothing: an untimed call could sit out the stall that is being looked for.
    """
    [snapshot] = data_dir.rglob(SNAPSHOT)
    seen, limit = {snapshot.stat().st_mtime_ns}, time.monotonic() + 600

    def taken() -> bool:
        if time.monotonic() > limit:
            raise RuntimeError("ten minutes of inserts brought on fewer than two snapshots")
        seen.add(snapshot.stat().st_mtime_ns)
        return len(seen) > 2

    return taken


def confirmed_episodes(actor: Actor, tape: Tape) -> Callable[[], int]:
    """Waits for each few episodes, so that a draw is timed behind snapshots and not a backlog."""
    episodes = tape.episodes()

    def write() -> int:
        steps = 0
        while steps < 10_000:
            episode = next(episodes)
            actor.insert_episode(TABLE, episode)
            steps += len(episode["reward"])
        actor.flush()
        return steps

    return write
