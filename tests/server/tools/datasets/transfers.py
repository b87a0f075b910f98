"""Exports and imports in this process, and awkward data to try them on."""

import collections
import dataclasses

import gymnasium as gym
import minari
import ml_dtypes
import numpy as np
from minari.data_collector import EpisodeBuffer
from rich.progress import Progress

from replay_client import Actor, Episodes, Learner
from replay_client.reading import read_pages, table_schema
from replay_common.arrays import ITEM_SIZES, dtype_named
from replay_server.tools.datasets.exporting import export_table
from replay_server.tools.datasets.importing import import_table

Pose = collections.namedtuple("Pose", "x angle")


class Interlude(Progress):
    """Calls `meanwhile` once, when the first page or piece is done."""

    def __init__(self, meanwhile):
        super().__init__(disable=True)
        self._pending = [meanwhile] if meanwhile else []

    def advance(self, *_):
        if self._pending:
            self._pending.pop()()


def export(client, table, path, meanwhile=None):
    return "\n".join(export_table(client, table, path, Interlude(meanwhile)))


def import_(actor, table, path, meanwhile=None, **options):
    return "\n".join(import_table(actor, table, path, Interlude(meanwhile), **options))


@dataclasses.dataclass
class Target:
    address: str
    actor: Actor
    table: str

    def take(self, path, **options):
        return import_(self.actor, self.table, path, **options)

    @property
    def size(self):
        return self.actor.info(self.table).size

    def draw(self, count, **options):
        with Learner(self.address, seed=0) as learner:
            return learner.sample(self.table, count, **options).data

    def any_episode(self):
        return self.draw(1, view=Episodes(packed=True))


def noise(rng, dtype, *shape):
    """Any bits at all, so NaNs with payloads too."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    dtype = dtype_named(dtype)
    return np.ndarray(shape, dtype, rng.bytes(int(np.prod(shape)) * dtype.itemsize))


def awkward(rng, rows):
    """Every dtype, every container, and keys that a file format might take for something else."""
    keys = [
        "a/b",
        "a%2Fb",
        "a",
        "a.npy",
        "a.b",
        "",
        ".",
        "..",
        "_",
        "../x",
        "\0",
        "é\n",
        1,
        "1",
        -1,
    ]
    keys += ["_index_0", "arr_0", "__priorities__", "__replay_server__"]
    return {key: noise(rng, "int16", rows) for key in keys} | {
        "dtypes": {name: noise(rng, name, rows, 3) for name in ITEM_SIZES},
        "scalars": [noise(rng, name, rows) for name in ("bool", "bfloat16", "complex64")],
        "signalling": np.full(rows, 0x7F81, np.uint16).view(ml_dtypes.bfloat16),
        "image": noise(rng, "uint8", rows, 32, 32, 3),
        "pose": Pose(noise(rng, "float64", rows, 2), (noise(rng, "int8", rows),)),
        "empty": ({}, [], np.zeros((rows, 0, 3), np.float32), np.zeros((rows, 2, 0), np.complex64)),
    }


def as_buffers(episodes, **more):
    return [
        EpisodeBuffer(
            observations=each["obs"],
            actions=each["action"],
            rewards=each["reward"],
            terminations=each["terminated"],
            truncations=each["truncated"],
            **more,
        )
        for each in episodes
    ]


def make_dataset(episodes, obs_space=None, **more):
    buffers = as_buffers(episodes, **more)
    numbers = gym.spaces.Discrete(2000, start=-1000)
    minari.create_dataset_from_buffers(
        "tests/replay-v0", buffers, observation_space=obs_space or numbers, action_space=numbers
    )


def contents(client, table):
    """The schema, and every step's bytes, priority, number and ending, in no order."""
    found = collections.Counter()
    for shard in client.info(table).shards:
        for page in read_pages(client, table, shard.index):
            found.update(_steps(page.steps))
    return table_schema(client, table), found


def _bytes(rows):
    return repr(rows.tolist()).encode() if rows.dtype == object else rows.tobytes()


def _steps(steps):
    priorities = [None] * steps.count if steps.priorities is None else steps.priorities.tolist()
    runs = [(0, 0, 0, steps.count, 0)] if steps.runs is None else steps.runs.tolist()
    row = 0
    for run, (_, _, start, length, ending) in enumerate(runs):
        for step in range(length):
            data = [_bytes(rows[row + run : row + run + 2]) for rows in steps.obs]
            data += [_bytes(rows[row]) for rows in steps.rest]
            place = steps.runs is not None and (start + step, ending * (step == length - 1))
            yield b"".join(data), priorities[row], place
            row += 1
