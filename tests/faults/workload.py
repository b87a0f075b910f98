"""What the fault test's clients write and draw. Every value can be told from its step's id.

An id is `actor << 40 | number`. An item's number counts up. A step's is `episode << 8 | step`.
"""

import itertools
import select
import sys
import time
from pathlib import Path

import numpy as np

from replay_client import Actor, Learner
from replay_server import Table

CAPACITY = 30_000_000  # nothing is evicted, so that everything can be audited
TABLES = [
    Table("items", "prioritized", CAPACITY),
    Table("steps", "prioritized", CAPACITY, mutable=["reward"]),
    Table("whole", "episodic", CAPACITY),
]
WIDTHS = {"items": 8, "steps": 256, "whole": 8}  # 256 is large enough to be compressed
ACTOR_SHIFT, EPISODE_SHIFT = 40, 8
_FACTORS = np.array([1, 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F, -1])
CONNECT_TIMEOUT = 120


def rows(ids, table):
    return np.asarray(ids)[..., None] * np.resize(_FACTORS, WIDTHS[table])


def torn(values, table):
    return (values != rows(values[:, 0], table)).any(axis=1)


def new_reward(ids):
    return 2 + ids % 1001


def episode_length(episode):
    return 1 + episode * 7 % 40


def episode_steps(actor):
    """The id of each step that an actor writes, and whether it ends its episode."""
    for episode in itertools.count():
        first, length = actor << ACTOR_SHIFT | episode << EPISODE_SHIFT, episode_length(episode)
        for step in range(length):
            yield first + step, step == length - 1


def told_to_stop():
    return bool(select.select([sys.stdin], [], [], 0)[0])


def read_receipts(folder):
    """For each actor's number, how many steps it has had confirmed in each table."""
    return {
        int(path.stem): dict(zip(WIDTHS, map(int, lines[-1].split()), strict=True))
        for path in folder.glob("*.txt")
        if (lines := path.read_text().split("\n")[:-1])
    }


def act(addresses, number, seed, receipts):
    """After each flush, note how many steps of each table are confirmed."""
    random, steps = np.random.default_rng([seed, number]), episode_steps(number)
    items = written = finished = 0
    with Actor(addresses, connect_timeout=CONNECT_TIMEOUT) as actor, receipts.open("ab", 0) as log:
        writers = {table: actor.writer(table) for table in ("steps", "whole")}
        while not told_to_stop():
            ids = (number << ACTOR_SHIFT) + items + np.arange(random.integers(2, 30))
            actor.insert("items", rows(ids[0], "items"))
            actor.insert_batch("items", rows(ids[1:], "items"), random.random(len(ids) - 1))
            items += len(ids)
            for step, last in itertools.islice(steps, random.integers(1, 20)):
                for table, writer in writers.items():
                    if step % (1 << EPISODE_SHIFT) == 0:
                        writer.reset(rows(step, table))
                    writer.step(-step, rows(step + 1, table), 1.0, last, False)
                written += 1
                finished = written if last else finished
            if random.random() < 0.3:
                actor.flush()
                log.write(b"%d %d %d\n" % (items, written, finished))
            time.sleep(0.02)


def learn(addresses, seed, receipts):
    """Note the id of each step whose new reward is confirmed."""
    random = np.random.default_rng(seed)
    learner = Learner(addresses, connect_timeout=CONNECT_TIMEOUT, seed=seed)
    with learner, receipts.open("ab", 0) as log:
        items, count = learner.batches("items", 64), 0
        while not told_to_stop():
            plain, steps = next(items), learner.sample("steps", 16)
            episodes = learner.sample("whole", 1).data["obs"][0]
            obs, next_obs = steps.data["obs"], steps.data["next_obs"]
            assert not torn(plain.data, "items").any()
            assert not torn(obs, "steps").any()
            assert (next_obs == rows(obs[:, 0] + 1, "steps")).all()
            assert (episodes == rows(episodes[0, 0] + np.arange(len(episodes)), "whole")).all()
            for table, batch in (("items", plain), ("steps", steps)):
                # Repeated keys fill the journal but not the table, so snapshots come often.
                keys = np.resize(batch.keys, 40_000)
                learner.update_priorities(table, keys, random.random(len(keys)))
            learner.update("steps", steps.keys, {"reward": new_reward(obs[:, 0])})
            learner.flush()
            log.write(obs[:, 0].tobytes())
            count += 3
            time.sleep(0.01)
    print(count)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["act", addresses, number, seed, receipts]:
            act(addresses, int(number), int(seed), Path(receipts))
        case ["learn", addresses, seed, receipts]:
            learn(addresses, int(seed), Path(receipts))
