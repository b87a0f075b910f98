"""Random traffic that mixes every way of writing, and all that clients can see of its result.

It uses only what the released clients have too, so that they can write the data.
"""

import hashlib

import numpy as np

from replay_client import Transitions
from replay_client.reading import read_pages
from replay_server import Table

TABLES = [
    Table("capped", "prioritized", max_bytes=6_000_000),
    Table("frames"),
    Table("episodes", "episodic"),
    Table("items", "prioritized", capacity=3000),
]
COUNTERS = ["size", "bytes", "episodes", "inserted", "sampled", "evicted", "stale_updates"]


class Mixture:
    def __init__(self, actor, learner, seed):
        self._actor, self._learner, self._rng = actor, learner, np.random.default_rng(seed)
        self._next_number = 0
        self._writers = {}

    def _observations(self, count):
        """Frames that are partly still, so that several share a chunk."""
        frames = np.zeros((count, 48, 48), np.uint8)
        frames[:, :14] = self._rng.integers(0, 256, (count, 14, 48), np.uint8)
        self._next_number += count
        return {"frame": frames, "number": np.arange(self._next_number - count, self._next_number)}

    def play(self, table, width, steps):
        rng = self._rng
        if (table, width) not in self._writers:
            writer = self._actor.writer(table, num_envs=width, autoreset="next_step")
            writer.reset(self._observations(width))
            self._writers[table, width] = writer, np.zeros(width, bool)
        writer, ended = self._writers[table, width]
        for _ in range(steps):
            ended[:] = (rng.random(width) < 0.04) & ~ended
            actions, rewards = rng.integers(6, size=width), rng.random(width)
            writer.step(actions, self._observations(width), rewards, ended, np.zeros(width, bool))

    def update(self, table, repeats):
        """Many keys make a long journal, which brings on a snapshot."""
        self._actor.flush()
        if self._actor.info(table).size:
            keys = np.tile(self._learner.sample(table, 500).keys, repeats)
            self._learner.update_priorities(table, keys, self._rng.exponential(3, len(keys)))

    def act(self):
        rng = self._rng
        choice = rng.random()
        if choice < 0.65:
            table = str(rng.choice(["capped", "frames", "episodes"]))
            self.play(table, int(rng.choice([256, 256, 3])), int(rng.integers(1, 25)))
        elif choice < 0.75:
            self._actor.insert_batch("items", self._observations(int(rng.integers(1, 2000))))
        elif choice < 0.95:
            self.update(str(rng.choice(["capped", "items"])), int(rng.choice([1, 400])))
        elif self._writers:
            self._writers.pop(next(iter(self._writers)))[0].close()

    def flush(self):
        self._actor.flush()
        self._learner.flush()


def contents(learner, table):
    """Each shard's counters, and a digest of its steps, endings and priorities."""
    shards = []
    for shard in learner.info(table).shards:
        digest = hashlib.sha256()
        for page in read_pages(learner, table, shard.index):
            for array in (*page.columns(), page.steps.runs, page.steps.priorities):
                digest.update(b"" if array is None else array.tobytes())
        shards.append({name: getattr(shard, name) for name in COUNTERS})
        shards[-1]["digest"] = digest.hexdigest()
    return shards


def drawn_keys(learner, table):
    """The keys of some steps, by the numbers in their observations."""
    if not learner.info(table).size:
        return {}
    batch = learner.sample(table, 1500, view=None if table == "items" else Transitions())
    numbers = batch.data["number"] if table == "items" else batch.data["obs"]["number"]
    return dict(zip(numbers.tolist(), batch.keys.tolist(), strict=True))
