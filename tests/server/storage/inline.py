"""A shard's table in this process, without sockets, and random requests to give it."""

import contextlib
import dataclasses
import itertools
import time
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from replay_common.steps import RUN, LatePriorities, Steps
from replay_common.wire import inserts
from replay_common.wire import replay_pb2 as pb
from replay_server.config import ShardConfig
from replay_server.rpc.gossip import Gossip
from replay_server.rpc.handlers import Handlers
from replay_server.rpc.weights import Weights
from replay_server.shard.pages import read_page
from replay_server.shard.served_queue import ServedQueue
from replay_server.shard.served_table import DrawRequest
from replay_server.shard.tables import open_tables
from tests.server.core.columns import as_columns, episode_schema, values, written_fields

REWRITES = 1_000_000 * np.arange(1, 4)  # a step that is written back gets its id plus one of these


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


def serve_tables(table, data_dir=None, salvage=False):
    return open_tables(shard_config(table, data_dir, salvage))


def handlers_of(tables):
    return Handlers(tables, Gossip(tables), Weights(None, tables.budget))


@contextlib.asynccontextmanager
async def serve(table, data_dir=None, salvage=False):
    async with serve_tables(table, data_dir, salvage) as tables:
        served = tables.served[table.name]
        served.absence.close()  # tests say when a sender is gone
        yield served


@contextlib.asynccontextmanager
async def serve_queue(table, data_dir=None, salvage=False, clock=time.monotonic):
    with mock.patch("replay_server.shard.tables.ServedQueue", partial(ServedQueue, clock=clock)):
        async with serve_tables(table, data_dir, salvage) as tables:
            yield tables.served[table.name]


async def insert(served, sender, request):
    insertion = inserts.read_insertion(request, served.table.schema, served.spec, sender)
    return await served.insert(insertion, request.SerializeToString())


def steps_message(packed, schema):
    framed = inserts.write_steps(pb.InsertRequest.STEPS_FIELD_NUMBER, packed, schema)
    return pb.InsertRequest.FromString(b"".join(framed.buffers)).steps


def contents(table):
    """All that a restart must bring back, in a form that compares with ==."""
    steps, senders = pb.Steps(), []
    if table.size:
        page, _ = read_page(table, table.evicted, table.inserted)
        plain = dataclasses.replace(table.spec, compression="none")
        steps = steps_message(inserts.pack_steps(page, table.schema, plain), table.schema)
        senders = page.runs["sender"].tolist()
    masses, awaited = getattr(table.selector, "masses", None), table.selector.awaited
    return {
        "steps": steps,
        "senders": (senders, dict(table.senders.sequences), list(table.senders.gaps)),
        "keys": table.keys.of(np.arange(table.evicted, table.inserted)).tolist(),
        "masses": masses is None or table.ring.read(masses, table.evicted, table.inserted).tolist(),
        "counters": (table.evicted, table.sampled, table.stale_updates, table.intake.dropped),
        "deleted": (table.first, table.store.deleted.total, table.store.deleted.open),
        "ledger": (table.ledger.inserted[:], table.ledger.sampled[:]),
        "bytes": table.bytes,
        "highest": table.selector.highest,
        "newest": table.newest,
        "episodes": (table.store.episodes, sorted(table.intake.open_episodes)),
        "waiting": {name: each.length for name, each in getattr(table.intake, "open", {}).items()},
        "awaited": {sender: np.array(pair).tolist() for sender, pair in awaited.items()},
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
        columns = as_columns(self.schema, parts)
        shuffled = np.split(self._stamp + rng.permutation(count), np.cumsum(runs["length"])[:-1])
        stamps = np.concatenate([np.sort(each) for each in shuffled])
        priorities = np.where(rng.random(count) < 0.3, np.nan, rng.exponential(2, count))
        split = self.schema.obs_fields
        steps = Steps(count, columns[:split], columns[split:], runs, priorities, stamps)
        packed = inserts.pack_steps(steps, self.schema, spec)
        request.steps.CopyFrom(steps_message(packed, self.schema))
        earlier = np.arange(max(self._stamp - 20, 0), self._stamp)
        late = LatePriorities(earlier, rng.exponential(2, len(earlier)), stamps[::2])
        inserts.write_late(request.late, late)
        self._stamp += count
        return request

    async def write_back(self, served):
        """Some of the steps are evicted, or yet to come."""
        rng, table, store = self._rng, served.table, served.table.store
        positions = rng.integers(table.evicted - 2, table.inserted + 2, 12)
        slots = table.ring.slot_of(positions)
        own = 1000 * store.entries["name"][store.episode[slots]].astype(int) + store.step[slots]
        ids = np.where(table.ring.holds(positions), own + rng.choice(REWRITES, 12), 777)
        parts = rng.permutation(served.spec.mutable)[: rng.integers(1, 3)].tolist()
        fields = written_fields(self.schema, parts, ids, self._width)
        await served.write_back(table.keys.of(positions), fields)

    async def act(self, served):
        """One random request."""
        rng, table, choice = self._rng, served.table, self._rng.random()
        served.declare(self.schema)
        if served.spec.mutable and rng.random() < 0.25:
            await self.write_back(served)
        elif choice < 0.6:
            writer = int(rng.integers(1, 3))
            await insert(served, writer, self.request(writer, served.spec))
        elif choice < 0.8:
            positions = rng.integers(table.evicted - 2, table.inserted + 1, 9)
            await served.update(table.keys.of(positions), rng.exponential(3, 9))
        elif choice < 0.92:
            await served.draw(DrawRequest(None, 3))
        else:
            if rng.random() < 0.5:  # or it comes back, and goes on with its truncated episodes
                self._playing = {key: at for key, at in self._playing.items() if key[0] != 2}
            if 2 in (unfinished := table.unfinished_senders()):
                served.dismiss(2, unfinished[2])
