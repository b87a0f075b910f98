"""Traffic from other processes, and the waits of a learner that draws meanwhile."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier, Event

import numpy as np

from benchmarks.checks import check_count, check_transitions
from benchmarks.contenders.ours import TABLE, Ours, step_writer
from benchmarks.tapes import Array, Tape
from replay_client import Actor

MAX_PROCESSES = 4
MakeWrite = Callable[[Actor, Tape], Callable[[], int]]

_ready: Barrier
_stop: Event


@dataclass
class Load:
    """What the actors did. It is filled in once they have stopped."""

    steps: int = 0
    cpu: float = 0
    finished: float = 0  # by `time.monotonic`


@contextmanager
def actors_writing(ours: Ours, actors: int, writer: MakeWrite = step_writer) -> Iterator[Load]:
    """Actors that write as fast as they can, as threads of a few processes, each with a client."""
    processes, context = min(actors, MAX_PROCESSES), multiprocessing.get_context("spawn")
    ready, stop = context.Barrier(processes + 1, timeout=120), context.Event()
    load = Load()
    with ProcessPoolExecutor(processes, context, _share, (ready, stop)) as pool:
        job = ours.address, ours.tape, actors // processes, writer
        futures = [pool.submit(_act, *job) for _ in range(processes)]
        try:
            ready.wait()  # for each to have connected, and written once
            before = ours.inserted()
            ready.wait()
            yield load
        finally:
            stop.set()
            parts = [future.result() for future in futures]
    load.steps, load.cpu = sum(part.steps for part in parts), sum(part.cpu for part in parts)
    load.finished = max(part.finished for part in parts)
    check_count(before + load.steps, ours.inserted())


def sample_waits(ours: Ours, until: Callable[[], bool]) -> Array:
    """The milliseconds taken by each blocking draw, with the update of the one before."""
    size, waits = ours.workload.batch_size, []
    priorities = np.random.default_rng(0).exponential(size=size)
    while not until():
        start = time.perf_counter()
        batch = ours.learner.sample(TABLE, size)
        waits.append(1e3 * (time.perf_counter() - start))
        ours.update(batch.keys, priorities)
        check_transitions(ours.tape, batch.data, size, frame_stack=1)
    return np.array(waits)


def after(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def _share(ready: Barrier, stop: Event) -> None:
    global _ready, _stop
    _ready, _stop = ready, stop


def _act(address: str, tape: Tape, threads: int, writer: MakeWrite) -> Load:
    def write_until_stopped(actor: Actor, write: Callable[[], int]) -> int:
        steps = 0
        while not _stop.is_set():
            steps += write()
        actor.flush()
        return steps

    with ExitStack() as stack, ThreadPoolExecutor(threads) as pool:
        actors = [stack.enter_context(Actor(address)) for _ in range(threads)]
        writes = [writer(actor, tape) for actor in actors]
        for actor, write in zip(actors, writes, strict=True):
            write()
            actor.flush()
        _ready.wait()
        _ready.wait()
        start = time.process_time()
        steps = sum(pool.map(write_until_stopped, actors, writes))
        return Load(steps, time.process_time() - start, time.monotonic())
