"""Measures a server through its public interface, from several client processes at once."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_client import Actor, Batch, Learner, ReplayError, Transitions
from replay_client.reading import table_spec
from replay_common.arrays import Array

# No user's table has this field, so one that holds anything else refuses the first step.
_FIELD = "replay-server bench"
_LONGEST_EPISODE = 1000
_EPISODE_BYTES = 4_000_000
_WARM_UP = 0.3  # seconds
# Without a timeout, min_size or a replay ratio might hold a draw back for ever.
_DRAW: dict[str, Any] = {"view": Transitions(), "timeout": 30.0}
_START_TIMEOUT = 120.0  # seconds for all the clients to be ready

Work = Callable[[], int]  # does a little, and returns how many steps that was


@dataclass(frozen=True)
class Plan:
    table: str
    obs_bytes: int
    batch_size: int
    seconds: float  # for each job
    clients: int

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


def measure(plan: Plan, actor: Actor, learner: Learner) -> Iterator[Figures]:
    """Each client process gets its own copy of `actor` and `learner`."""
    clients = plan.clients
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(clients, context) as pool:
        together = manager.Barrier(clients, timeout=_START_TIMEOUT)
        for job in _JOBS:
            futures = [
                pool.submit(_run, job, plan, actor, learner, together) for _ in range(clients)
            ]
            # One client's failure breaks the others' barrier, which is not the cause.
            futures.sort(key=lambda future: not isinstance(future.exception(), ReplayError))
            steps, seconds, cpu, calls = zip(*(each.result() for each in futures), strict=True)
            blocking = np.concatenate(calls) if _JOBS[job] is _blocking_draws else None
            yield Figures(job, sum(steps) / max(seconds), sum(cpu) / sum(steps), blocking)


def _run(
    job: str, plan: Plan, actor: Actor, learner: Learner, together: Any
) -> tuple[int, float, float, Array]:
    """The steps, the seconds, the processor's seconds, and the seconds of each call."""

    def repeat(seconds: float) -> tuple[int, Array]:
        steps, times = 0, [time.perf_counter()]
        while times[-1] - times[0] < seconds:
            steps += work()
            times.append(time.perf_counter())
        actor.flush()
        learner.flush()
        return steps, np.diff(times)

    with actor, learner:
        try:
            work = _JOBS[job](plan, actor, learner)
            repeat(min(_WARM_UP, plan.seconds))
        except BaseException:
            together.abort()
            raise
        together.wait()
        repeat(min(_WARM_UP, plan.seconds))  # uses up what was prefetched meanwhile
        start, cpu = time.perf_counter(), time.process_time()
        steps, calls = repeat(plan.seconds)
        return steps, time.perf_counter() - start, time.process_time() - cpu, calls


def _single_steps(plan: Plan, actor: Actor, _: Learner) -> Work:
    writer, (first, *later) = actor.writer(plan.table), plan.observations()
    steps = [({_FIELD: obs}, float(n), n == len(later) - 1) for n, obs in enumerate(later)]

    def write() -> int:
        writer.reset({_FIELD: first})
        for obs, reward, terminated in steps:
            writer.step(0, obs, reward, terminated, False)
        return len(steps)

    return write


def _whole_episodes(plan: Plan, actor: Actor, _: Learner) -> Work:
    obs = plan.observations()
    numbers = np.arange(len(obs) - 1)
    episode = {
        "obs": {_FIELD: obs},
        "action": np.zeros_like(numbers),
        "reward": numbers.astype(np.float32),
        "terminated": numbers == numbers[-1],
        "truncated": np.zeros(len(numbers), bool),
    }

    def write() -> int:
        actor.insert_episode(plan.table, episode)
        return len(numbers)

    return write


def _prefetched_draws(plan: Plan, _: Actor, learner: Learner) -> Work:
    batches = learner.batches(plan.table, plan.batch_size, prefetch=16, **_DRAW)
    return _learning(plan, learner, batches)


def _blocking_draws(plan: Plan, _: Actor, learner: Learner) -> Work:
    batches = (learner.sample(plan.table, plan.batch_size, **_DRAW) for _ in itertools.count())
    return _learning(plan, learner, batches)


def _learning(plan: Plan, learner: Learner, batches: Iterator[Batch]) -> Work:
    obs, data = plan.observations(), next(batches).data
    numbers = data["reward"].astype(np.int64)
    for name, wanted in (("obs", obs[numbers]), ("next_obs", obs[numbers + 1])):
        if not np.array_equal(data[name][_FIELD], wanted):
            raise ReplayError(f"the {name} drawn from table {plan.table!r} is not what was written")
    updating = table_spec(learner, plan.table).traits.prioritized
    errors = np.random.default_rng(0).exponential(size=plan.batch_size)

    def learn() -> int:
        batch = next(batches)
        if updating:
            learner.update_priorities(plan.table, batch.keys, errors)
        return plan.batch_size

    return learn


_JOBS = {
    "write step by step": _single_steps,
    "write whole episodes": _whole_episodes,
    "draw with prefetch": _prefetched_draws,
    "draw by blocking calls": _blocking_draws,
}
