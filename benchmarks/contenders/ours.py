"""This server, through its public interface."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from benchmarks.contenders import Contender, Draw, Setting
from benchmarks.tapes import Array, Tape
from benchmarks.workloads import INSERT_BATCH, SEQUENCE_LENGTH, SEQUENCE_PERIOD, Workload
from replay_client import Actor, Learner, Sequences, Transitions
from replay_server import Server, Table

TABLE = "bench"


class Ours(Contender):
    version = version("replay-server")

    def __init__(self, workload: Workload, tape: Tape, capacity: int, **server: Any) -> None:
        super().__init__(workload, tape, capacity)
        table = Table(TABLE, "prioritized" if workload.prioritized else "uniform", capacity)
        self.address = self.resources.enter_context(Server([table], **server)).address
        self.actor = self.resources.enter_context(Actor(self.address))
        self.learner = self.resources.enter_context(Learner(self.address))

    def fill(self) -> None:
        for episode in self.tape.episodes(self.capacity):
            self.actor.insert_episode(TABLE, episode)
        self.actor.flush()

    def writer(self, setting: Setting) -> Callable[[], int]:
        if self.workload.job == "write_steps":
            return step_writer(self.actor, self.tape)
        batches = itertools.cycle(self.tape.batches(INSERT_BATCH))

        def write_batch() -> int:
            self.actor.insert_batch(TABLE, next(batches))
            return INSERT_BATCH

        return write_batch

    def draws(self, setting: Setting) -> Iterator[Draw]:
        size, prefetch, view = self.workload.batch_size, self.workload.prefetch, self._view()
        if prefetch:
            batches = self.learner.batches(TABLE, size, view=view, prefetch=prefetch)
        else:
            batches = iter(partial(self.learner.sample, TABLE, size, view=view), None)
        for batch in batches:
            yield batch.data, batch.keys

    def update(self, keys: Array, priorities: Array) -> None:
        self.learner.update_priorities(TABLE, keys, priorities)

    def flush(self) -> None:
        self.actor.flush()
        self.learner.flush()

    def inserted(self) -> int:
        return self.learner.info(TABLE).inserted

    def _view(self) -> Transitions | Sequences | None:
        if self.workload.job == "write_batches":
            return None
        if self.workload.sequences:
            return Sequences(SEQUENCE_LENGTH, pad=False, period=SEQUENCE_PERIOD)
        return Transitions(frame_stack=self.workload.frame_stack)


def step_writer(actor: Actor, tape: Tape) -> Callable[[], int]:
    """A function that writes the tape's next episode step by step, and returns its length."""
    writer, plays = actor.writer(TABLE), itertools.cycle(tape.plays())

    def write_episode() -> int:
        first_obs, steps = next(plays)
        writer.reset(first_obs)
        for _, action, obs, reward, terminated in steps:
            writer.step(action, obs, reward, terminated, False)
        return len(steps)

    return write_episode
