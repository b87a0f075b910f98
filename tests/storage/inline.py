"""A shard's table in this process, without sockets, and random requests to give it."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from replay_client.data.arrays import as_rows
from replay_client.data.schema import flatten
from replay_client.data.steps import RUN, LatePriorities, Steps
from replay_client.wire import inserts
from replay_client.wire import replay_pb2 as pb
from replay_server.config import ShardConfig, spec_of
from replay_server.core.state import TableState
from replay_server.service.budget import Budget
from replay_server.service.hosted import HostedTable
from replay_server.service.pages import read_page
from replay_server.storage.directory import open_directory
from tests.core.columns import episode_schema, values


def shard_config(table, data_dir=None, salvage=False):
    return ShardConfig(
        cluster="inline",
        index=0,
        peers=["127.0.0.1:1"],
        host="127.0.0.1",
        port=1,
        tables=[table],
        memory=1 << 30,
        data_dir=data_dir,
        fsync="never",
        salvage=salvage,
        token=None,
        tls=None,
        seed=0,
    )


@contextlib.asynccontextmanager
async def hosted(table, data_dir=None, salvage=False):
    config = shard_config(table, data_dir, salvage)
    budget = Budget(config)
    state = TableState(spec_of(table, 1), 0, budget.max_bytes(table), np.random.default_rng(0))
    async with open_directory(config, [state], budget.enforce) as [disk]:
        served = HostedTable(state, disk, budget, lambda: None)
        for timer in served.presence._timers.values():  # tests say when a writer is gone
            timer.cancel()
        yield served


def contents(state):
    """All that a restart must bring back, in a form that compares with ==."""
    table, ring = state.table, state.table.ring
    waiting = table.unfinished.open.items() if table.unfinished else ()
    return {
        "steps": read_page(state, pb.ReadRequest()),
        "keys": state.keys.of(np.arange(ring.tail, ring.head)).tolist(),
        "masses": table.masses is None or ring.read(table.masses, ring.tail, ring.head).tolist(),
        "counters": (state.evicted, state.sampled, state.stale_updates, state.dropped),
        "ledger": (state.ledger.inserted[:], state.ledger.sampled[:]),
        "bytes": state.bytes,
        "highest": state.priorities.highest,
        "newest": state.newest,
        "episodes": (table.episodes, sorted(table.open_episodes)),
        "unfinished": {name: episode.length for name, episode in waiting},
        "writers": (dict(state.sequences), list(state.skipped)),
        "awaited": {w: np.array(pair).tolist() for w, pair in state.priorities.awaited.items()},
    }


def files(directory):
    paths = sorted(path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


class Traffic:
    """Two writers of three environments each, and a learner. Observations count up."""

    def __init__(self, width, seed):
        self.schema, self._width = episode_schema(width), width
        self._rng, self._names = np.random.default_rng(seed), itertools.count(1)
        self._playing = {}  # the name and next step of each writer's environments
        self._sequences, self._stamp = {1: 0, 2: 0}, 0

    def request(self, writer, spec):
        rng, runs = self._rng, []
        self._sequences[writer] += 1 + (rng.random() < 0.05)
        request = pb.InsertRequest(sequence=self._sequences[writer], tally=self._stamp)
        for environment in rng.permutation(3)[: rng.integers(1, 4)].tolist():
            name, start = self._playing.pop((writer, environment), (next(self._names), 0))
            length, fate = int(rng.integers(1, 6)), rng.choice([0, 1, 2, 4], p=[0.6, 0.2, 0.1, 0.1])
            runs.append((writer, name, start, length, fate % 4))
            if fate == 0:
                self._playing[writer, environment] = name, start + length
            request.cut.extend([name] if fate == 4 else [])
        seen = [1000 * name + start + np.arange(length + 1) for _, name, start, length, _ in runs]
        parts = values(
            np.concatenate(seen), np.concatenate([each[:-1] for each in seen]), self._width
        )
        runs, count = np.array(runs, RUN), sum(map(len, seen)) - len(seen)
        columns = [
            as_rows(array)
            for name, nest in self.schema.parts.items()
            for array in flatten(nest, parts[name], (count + len(runs) * (name == "obs"),))
        ]
        shuffled = np.split(self._stamp + rng.permutation(count), np.cumsum(runs["length"])[:-1])
        stamps = np.concatenate([np.sort(each) for each in shuffled])
        priorities = np.where(rng.random(count) < 0.3, np.nan, rng.exponential(2, count))
        split = self.schema.obs_fields
        steps = Steps(count, columns[:split], columns[split:], runs, priorities, stamps)
        inserts.write_steps(
            request.steps, inserts.pack_steps(steps, self.schema, spec), self.schema
        )
        earlier = np.arange(max(self._stamp - 20, 0), self._stamp)
        late = LatePriorities(earlier, rng.exponential(2, len(earlier)), stamps[::2])
        inserts.write_late(request.late, late)
        self._stamp += count
        return request

    async def act(self, table):
        """One random request."""
        rng, state, choice = self._rng, table.state, self._rng.random()
        table.adopt(self.schema)
        if choice < 0.6:
            writer = int(rng.integers(1, 3))
            request = self.request(writer, table.spec)
            await table.insert(writer, request, request.SerializeToString())
        elif choice < 0.8:
            updates, positions = (
                pb.Updates(),
                rng.integers(state.evicted - 2, state.inserted + 1, 9),
            )
            inserts.write_updates(updates, state.keys.of(positions), rng.exponential(3, 9))
            table.update(updates)
        elif choice < 0.92:
            await table.draw(pb.Draw(count=3), pb.SampleResponse())
        else:
            if rng.random() < 0.5:  # or it comes back, and goes on with its truncated episodes
                self._playing = {key: at for key, at in self._playing.items() if key[0] != 2}
            if 2 in (lingering := state.lingering()):
                table._dismiss(2, lingering[2])
