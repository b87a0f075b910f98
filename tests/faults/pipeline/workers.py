"""The clients of a three-stage pipeline. Every value can be told from its group's number.

Each lease has a stamp of its own, which its ack puts in the rows. So the next stage sees whose ack
counted.
"""

import itertools
import json
import random
import select
import sys
import time
from pathlib import Path

import numpy as np

from replay_client import Actor, LeaseLostError

STAGES = ["generate", "score", "train"]
_CONNECT_TIMEOUT = 120
_NOISE = np.random.default_rng(0).integers(0, 2**62, 4096)  # so that snapshots come often


def sizes_at(stage, numbers):
    return 1 + numbers % (2 if stage == "generate" else 5)


def rows_at(stage, numbers):
    """What these groups have when they reach the stage, without the stamps."""
    sizes = sizes_at(stage, numbers)
    owners = np.repeat(numbers, sizes)
    ids = 10 * owners + np.concatenate(list(map(np.arange, sizes)))
    rows = {"number": owners, "text": [f"{stage == 'generate'} {each}" for each in ids]}
    if stage != "generate":
        rows |= {"tokens": [np.arange(each % 7) + each for each in ids]}
        rows |= {"noise": _NOISE ^ ids[:, None]}
    return rows | ({"reward": ids / 2} if stage == "train" else {})


def feed(address):
    with Actor(address, connect_timeout=_CONNECT_TIMEOUT) as actor:
        count = 0
        while not select.select([sys.stdin], [], [], 0)[0]:
            actor.insert_group("work", rows_at("generate", np.array([count])))
            count += 1
        actor.end_input("work")
    print(count)


def work(address, stage, worker, notes):
    """Notes each lease before its ack, and then how that went."""
    rng, stamps = random.Random(worker), itertools.count(worker << 32)
    with Actor(address, connect_timeout=_CONNECT_TIMEOUT) as actor, notes.open("ab", 0) as log:

        def note(**facts):
            log.write(json.dumps(facts).encode() + b"\n")

        for lease in actor.leases("work", 4, stage=stage, prefetch=worker % 2):
            data, stamp, firsts = lease.data, next(stamps), np.cumsum(lease.sizes) - lease.sizes
            numbers = data["number"][firsts]
            note(
                stamp=stamp,
                stage=stage,
                numbers=numbers.tolist(),
                deliveries=lease.deliveries.tolist(),
                came_by=data.pop("stamp", np.zeros(lease.sizes.sum(), int))[firsts].tolist(),
                whole=_same(data, rows_at(stage, numbers)),
            )
            time.sleep(rng.uniform(0, 0.02))
            try:
                if rng.random() < 0.03:
                    lease.release()
                _ack(lease, stage, numbers, stamp)
                note(stamp=stamp, counted=True)
            except LeaseLostError:
                note(stamp=stamp, counted=False)


def _ack(lease, stage, numbers, stamp):
    sizes = sizes_at("train", numbers)
    stamped = {"stamp": np.full(sizes.sum(), stamp)}
    if stage == "generate":
        lease.ack(rows_at("score", numbers) | stamped, sizes=sizes)
    elif stage == "score":
        lease.ack({"reward": rows_at("train", numbers)["reward"]} | stamped)
    else:
        lease.ack()


def _same(data, expected):
    return data.keys() == expected.keys() and all(
        len(data[name]) == len(rows) and all(map(np.array_equal, data[name], rows))
        for name, rows in expected.items()
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["feed", address]:
            feed(address)
        case ["work", address, stage, worker, notes]:
            work(address, stage, int(worker), Path(notes))
