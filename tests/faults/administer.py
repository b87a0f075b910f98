"""The fault test's admin. It checks that each change took effect whole, and once."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from replay_client import Actor, Admin, Learner
from tests.faults.workload import CAPACITY, CONNECT_TIMEOUT, read_receipts, told_to_stop
from tests.support.waiting import eventually


def expect(admin, table, **counters):
    """Once every shard is up, since one that is down gets a change when it is back."""

    def whole_info():
        info = admin.info(table)
        return all(shard.up for shard in info.shards) and info

    info = eventually(whole_info, CONNECT_TIMEOUT)
    assert {name: getattr(info, name) for name in counters} == counters, info


def live_a_life(admin, actor, learner, table):
    """Of a table of its own. Yields after each change."""
    admin.create(table, capacity=1000)
    yield expect(admin, table, size=0, capacity=1000)
    actor.insert_batch(table, np.arange(40))
    actor.flush()
    admin.delete(table, learner.sample(table, 10, replace=False).keys)
    yield expect(admin, table, size=30, deleted=10)
    admin.alter(table, kind="prioritized", capacity=500)
    yield expect(admin, table, size=30, capacity=500, kind="prioritized")
    admin.clear(table)
    actor.insert_batch(table, np.arange(6))
    actor.flush()
    yield expect(admin, table, size=6, inserted=6, sampled=0, deleted=0)
    admin.drop(table)
    expect(admin, "items")
    assert table not in admin.tables()
    yield


def administer(addresses, folder):
    """Leaves the last checkpoint's name in a file, with what was confirmed before it."""
    options, changes = {"connect_timeout": CONNECT_TIMEOUT}, 0
    with Admin(addresses, **options) as admin:
        for number in itertools.count():
            with Actor(addresses, **options) as actor, Learner(addresses, **options) as learner:
                changes += len(list(live_a_life(admin, actor, learner, "scratch")))
            for table in "items", "steps":  # under the actors and the learner
                admin.alter(table, capacity=CAPACITY + 2 * (number % 2), alpha=1 / (1 + number % 3))
            receipts = read_receipts(folder)
            admin.checkpoint(name := f"number {number}")
            (folder / "checkpoint.json").write_text(json.dumps([name, receipts]))
            if number:
                admin.remove_checkpoint(f"number {number - 1}")
            expect(admin, "items")
            assert admin.checkpoints() == [name]
            changes += 3 + bool(number)
            if told_to_stop():
                return print(changes)


if __name__ == "__main__":
    administer(sys.argv[1], Path(sys.argv[2]))
