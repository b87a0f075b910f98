"""Measures a server through its public interface, from several client processes at once."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from replay_client import Actor, Batch, Learner, ReplayError, Transitions
from replay_common.arrays import Array

# No user's table has this field, so one that holds anything else refuses the first step.
_FIELD = "replay-server bench"
_LONGEST_EPISODE = 1000
_EPISODE_BYTES = 4_000_000
_WARM_UP = 0.3  # seconds
_PATIENCE = 30.0  # seconds, for a draw that min_size or a ratio may hold back for ever

Work = Callable[[], int]  # does a little, and returns how many steps that was


@dataclass(frozen=True)
class Plan:
    actor: Actor
    learner: Learner
    table: str
    obs_bytes: int
    batch_size: int
    seconds: float

    def observations(self) -> Array:
        """One episode's. They don't compress, and each step's reward is its number."""
        steps = min(max(_EPISODE_BYTES // self.obs_bytes, 2), _LONGEST_EPISODE)
        return np.random.default_rng(0).integers(256, size=(steps + 1, self.obs_bytes), dtype="u1")


@dataclass(frozen=True)
class Figures:
    job: str
    rate: float  # steps a second, over all clients
    cpu: float  # seconds of the clients' processor time for each step
    calls: Array | None  # the seconds that each blocking call took


def measure(plan: Plan, clients: int) -> Iterator[Figures]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(clients, context) as pool:
        together = manager.Barrier(clients, timeout=4 * _PATIENCE)
        for job in _JOBS:
            futures = [pool.submit(_run, plan, job, together) for _ in range(clients)]
            # One client's failure breaks the others' barrier, which is not the cause.
            futures.sort(key=lambda future: not isinstance(future.exception(), ReplayError))
            steps, seconds, cpu, calls = zip(*(each.result() for each in futures), strict=True)
            blocking = np.concatenate(calls) if _JOBS[job] is _blocking_draws else None
            yield Figures(job, sum(steps) / max(seconds), sum(cpu) / sum(steps), blocking)


def _run(plan: Plan, job: str, together: Any) -> tuple[int, float, float, Array]:
    with plan.actor, plan.learner:
        try:
            work = _JOBS[job](plan)
            _repeat(plan, work, min(_WARM_UP, plan.seconds))
        except BaseException:
            together.abort()
            raise
        together.wait()
        _repeat(plan, work, min(_WARM_UP, plan.seconds))  # uses up what was prefetched meanwhile
        start, cpu = time.perf_counter(), time.process_time()
        steps, calls = _repeat(plan, work, plan.seconds)
        return steps, time.perf_counter() - start, time.process_time() - cpu, calls


def _repeat(plan: Plan, work: Work, seconds: float) -> tuple[int, Array]:
    steps, times = 0, [time.perf_counter()]
    while times[-1] - times[0] < seconds:
        steps += work()
        times.append(time.perf_counter())
    plan.actor.flush()
    plan.learner.flush()
    return steps, np.diff(times)


def _single_steps(plan: Plan) -> Work:
    writer, (first, *later) = plan.actor.writer(plan.table), plan.observations()
    steps = [({_FIELD: obs}, float(n), n == len(later) - 1) for n, obs in enumerate(later)]

    def write() -> int:
        writer.reset({_FIELD: first})
        for obs, reward, terminated in steps:
            writer.step(0, obs, reward, terminated, False)
        return len(steps)

    return write


def _whole_episodes(plan: Plan) -> Work:
    obs = plan.observations()
    numbers = np.arange(len(obs) - 1)
    episode = {
        "obs": {_FIELD: obs},
        "action": np.zeros_like(numbers),
        "reward": numbers.astype(np.float32),
        "terminated": numbers == numbers[-1],
        "truncated": numbers < 0,
    }

    def write() -> int:
        plan.actor.insert_episode(plan.table, episode)
        return len(numbers)

    return write


def _prefetched_draws(plan: Plan) -> Work:
    options: dict[str, Any] = {"view": Transitions(), "prefetch": 16, "timeout": _PATIENCE}
    return _learning(plan, plan.learner.batches(plan.table, plan.batch_size, **options))


def _blocking_draws(plan: Plan) -> Work:
    sample = partial(plan.learner.sample, view=Transitions(), timeout=_PATIENCE)
    return _learning(
        plan, map(sample, itertools.repeat(plan.table), itertools.repeat(plan.batch_size))
    )


def _learning(plan: Plan, batches: Iterator[Batch]) -> Work:
    obs, data = plan.observations(), next(batches).data
    numbers = data["reward"].astype(np.int64)
    for name, wanted in (("obs", obs[numbers]), ("next_obs", obs[numbers + 1])):
        if not np.array_equal(data[name][_FIELD], wanted):
            raise ReplayError(f"the {name} drawn from table {plan.table!r} is not what was written")
    updating = plan.learner.info(plan.table).kind == "prioritized"
    errors = np.random.default_rng(0).exponential(size=plan.batch_size)

    def learn() -> int:
        batch = next(batches)
        if updating:
            plan.learner.update_priorities(plan.table, batch.keys, errors)
        return plan.batch_size

    return learn


_JOBS = {
    "write step by step": _single_steps,
    "write whole episodes": _whole_episodes,
    "draw with prefetch": _prefetched_draws,
    "draw by blocking calls": _blocking_draws,
}
