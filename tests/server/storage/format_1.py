"""Made tests/server/storage/format-1, with `python -m tests.server.storage.format_1 FOLDER`.

That folder is what a release stored. It must never be made again or edited.
"""

import json
import sys
from pathlib import Path

import numpy as np

from replay_client import Actor, Learner
from replay_client.reading import read_pages
from replay_server import Server, Table
from tests.support import KINDS, eventually

TABLES = [Table(kind, kind, 60, alpha=1, epsilon=0) for kind in KINDS] + [
    Table("items", capacity=8)
]


def observation(number):
    return {"number": number, "frame": np.full((48, 48), number % 256, np.uint8)}


def play(writer, first, steps, terminated):
    writer.reset(observation(first))
    for number in range(first, first + steps):
        last = terminated and number == first + steps - 1
        writer.step(
            -number, observation(number + 1), number / 2, last, False, priority=1 + number % 5
        )


def write(actor, first):
    for kind in KINDS:
        for number in range(6):  # the third is cut short, and the last stays open
            writer = actor.writer(kind, priority_lag=1)
            play(writer, first + 100 * number, 4 + number, number not in (2, 5))
            if number < 5:
                writer.close()
    actor.insert_batch("items", (np.arange(first, first + 5), np.full((5, 2), 2**53 + 1)))
    actor.flush()


def describe(address):
    """All that clients can see, as JSON would give it."""
    with Learner(address) as learner, Actor(address) as actor:
        version, weights = actor.weights(timeout=5)
        seen = {"weights": [version, weights["w"].tolist()]}
        for name in learner.tables():
            info = learner.info(name)
            pages = [page for shard in (0, 1) for page in read_pages(learner, name, shard)]
            seen[name] = {
                "counters": [
                    info.size,
                    info.inserted,
                    info.sampled,
                    info.episodes,
                    info.stale_updates,
                ],
                "sums": [
                    [c.reshape(len(c), -1).sum(1).tolist() for c in p.columns()] for p in pages
                ],
                "runs": [p.steps.runs.tolist() for p in pages if p.steps.runs is not None],
                "priorities": [p.steps.priorities.tolist() for p in pages if name == "prioritized"],
            }
    return json.loads(json.dumps(seen))


def keys_and_chances(learner):
    batch = learner.sample("prioritized", 3000)
    drawn = zip(
        batch.data["obs"]["number"].tolist(),
        batch.keys.tolist(),
        batch.probabilities.tolist(),
        strict=True,
    )
    return sorted(map(list, set(drawn)))


def make(folder):
    with Server(TABLES, shards=2, data_dir=folder, seed=1) as server:
        actor, learner = Actor(server.address), Learner(server.address, seed=1)
        write(actor, 1000)
        for table in TABLES:  # each draw is a record, and enough of them bring on a snapshot
            while any(folder.glob(f"*/table-{table.name}-*/journal-0000000000")):
                learner.sample(table.name, 32)
        with Actor(server.address) as second:
            write(second, 2000)
        batch = learner.sample("prioritized", 10)
        learner.update_priorities("prioritized", [*batch.keys, 5], np.arange(11.0) + 1)
        learner.publish({"w": np.arange(3.0)})
        before = learner.info("episodic").inserted
        actor._session._disconnect()  # as if it had died, with episodes open
        eventually(lambda: learner.info("episodic").inserted > before)
        drawn = keys_and_chances(learner)
        learner.close()
        expected = {"seen": describe(server.address), "drawn": drawn}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    make(Path(sys.argv[1]))
