"""The programs that run on a test network's hosts. The variables tell them where the server is."""

import json
import sys
import time

import numpy as np

from replay_client import Actor, Learner
from tests.faults.workload import told_to_stop
from tests.support.shards import stored_items

COMMAND = (sys.executable, "-u", "-m", "tests.deploy.clients")
TABLE = "replay"
_CONNECT_TIMEOUT = 16  # which sets the pings too: a silent shard is found within 12 s


def act(first):
    """Writes whole numbers from `first` until its input ends, and prints where it stopped."""
    with Actor(connect_timeout=_CONNECT_TIMEOUT) as actor:
        while not told_to_stop():
            actor.insert_batch(TABLE, np.arange(first, first + 6))
            first += 6
            time.sleep(0.05)
    print(first)


def learn():
    """For each line of input: draws, updates, and prints what it sees."""
    with Learner(connect_timeout=_CONNECT_TIMEOUT, seed=0) as learner:
        for _ in sys.stdin:
            batch = learner.sample(TABLE, 256)
            learner.update_priorities(TABLE, batch.keys, np.ones(256))
            shards = learner.info(TABLE).shards
            seen = {
                "drawn": batch.data.tolist(),
                "drawn_from": sorted(set((batch.keys % len(shards)).tolist())),
                "sizes": [shard.size if shard.up else None for shard in shards],
                "addresses": [shard.address for shard in shards],
            }
            print(json.dumps(seen))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["act", first]:
            act(int(first))
        case ["learn"]:
            learn()
        case ["audit"]:
            print(stored_items(None, TABLE))
