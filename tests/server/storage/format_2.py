"""Made format-2 and fields-2 here, with `python -m tests.server.storage.format_2 FOLDER`.

They are what a release stored. They must never be made again or edited.
"""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
import psutil

from replay_client import Actor, Learner
from replay_server import Server, Table
from tests.server.storage import format_1
from tests.support import eventually
from tests.support.shards import full_disk

TABLE = Table("fields", "episodic", ragged=["obs.tokens"], jpeg=["obs.camera"])
LENGTH = 4  # of each episode


def observation(number):
    return {
        "number": number,
        "task": "叠衬衫\0",
        "data": bytes(number % 3),
        "tokens": np.full(number % 4, number, np.int32),
        "camera": np.full((8, 8, 3), number, np.uint8),
    }


def take_snapshot(server, folder, table):
    """A write that the disk refuses brings on a snapshot."""
    with Learner(server.address) as learner, contextlib.ExitStack() as stack:
        for shard in psutil.Process().children():
            stack.enter_context(full_disk(shard.pid))
        learner.update_priorities(table, [0, 1], [1.0, 1.0])
        learner.flush()
    eventually(lambda: not any(folder.glob(f"*/table-{table}-*/journal-0000000000")))


def make(folder):
    """Like format-1."""
    with Server(format_1.TABLES, shards=2, data_dir=folder, seed=1) as server:
        with Actor(server.address) as actor:
            format_1.write(actor, 1000)
            actor.flush()  # the ends of its writers
            for table in format_1.TABLES:
                take_snapshot(server, folder, table.name)
            format_1.write(actor, 2000)
        with Learner(server.address, seed=1) as learner:
            keys = learner.sample("prioritized", 10).keys
            learner.update_priorities("prioritized", keys, np.arange(10.0) + 1)
            learner.publish({"w": np.arange(3.0)})
            drawn = format_1.keys_and_chances(learner)
        expected = {"seen": format_1.describe(server.address), "drawn": drawn}
    (folder / "expected.json").write_text(json.dumps(expected))


def make_fields(folder):
    """Of three episodes, one is in a block, one open in the snapshot, and one in the journal."""
    with Server([TABLE], data_dir=folder) as server, Actor(server.address) as actor:
        writer = actor.writer("fields")
        for first in (10, 20, 30):
            writer.reset(observation(first))
            for step in range(1, LENGTH + 1):
                writer.step(0, observation(first + step), 0, step == LENGTH, False)
                actor.flush()
                if first + step == 22:
                    take_snapshot(server, folder, "fields")


if __name__ == "__main__":
    make(Path(sys.argv[1], "format-2"))
    make_fields(Path(sys.argv[1], "fields-2"))
