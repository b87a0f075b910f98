"""Shards that hear the same changes in any order come to the same catalogue."""

import functools
import random

from replay_server import Table
from replay_server.catalogue import Catalogue, Entry, Saved, Task
from tests.support import SEED


def changed(catalogue, rng):
    name, stamp = rng.choice("ab"), catalogue.next_stamp(rng.randrange(40))  # clocks disagree
    entry, id = catalogue.entry(name), rng.getrandbits(60)
    if (
        pending := [each for each in catalogue.tasks.items() if each[1].left]
    ) and rng.random() < 0.3:
        id, task = rng.choice(pending)
        return catalogue.with_task(id, task.done_by(rng.choice(list(task.left)), 1))
    if entry.dropped:
        return catalogue.with_entry(name, Entry(id=stamp, epoch=stamp, table=Table(name)))
    return rng.choice(
        [
            catalogue.with_entry(name, entry.but(epoch=stamp)),
            catalogue.with_entry(name, Entry(id=entry.id, epoch=stamp, dropped=True)),
            catalogue.with_entry(name, entry.altered({"capacity": rng.randrange(1, 9)}, stamp)),
            catalogue.with_task(id, Task(stamp=stamp, kind="delete", left={0: "", 1: ""})),
        ]
    )


def test_the_order_of_merging_does_not_matter():
    rng = random.Random(SEED)
    for _ in range(20):
        shards = [Catalogue()] * 3
        for _ in range(40):
            one, other = rng.sample(range(3), 2)
            merges = rng.random() < 0.3
            shards[one] = shards[one].merged(shards[other]) if merges else changed(shards[one], rng)
        results = []
        for _ in range(4):
            sent = [Catalogue.model_validate_json(each.model_dump_json()) for each in shards]
            results.append(functools.reduce(Catalogue.merged, rng.sample(sent * 2, 6)))
        assert len({each.digest for each in results}) == 1
        assert results[0].digest and all(each == results[0] for each in results)


def test_a_task_is_remembered_until_every_shard_has_done_it():
    catalogue = Catalogue().with_task(1, Task(stamp=1, kind="delete", left={2: ""}))
    for id in range(2, 200):
        catalogue = catalogue.with_task(id, Task(stamp=id))
    assert list(catalogue.tasks) == [1, *range(136, 200)]


def capacity(saved):
    return saved.catalogue.tables(saved.configured)["t"].capacity


def test_a_rolling_restart_takes_a_changed_setting_once():
    first = second = Saved().started_with([Table("t", capacity=100)], 1)
    first = first.started_with([Table("t", capacity=200)], 2)
    assert capacity(first) == 200
    altered = first.catalogue.entry("t").altered({"capacity": 5000}, 3)
    second = second.but(catalogue=first.catalogue.with_entry("t", altered))
    second = second.started_with([Table("t", capacity=200)], 4)
    assert capacity(second) == 5000
    assert capacity(second.started_with([Table("t", capacity=100)], 5)) == 100


def test_a_config_that_gains_a_live_table_changes_only_what_it_says():
    live = Entry(id=1, epoch=1, table=Table("t", "prioritized", 2_000_000, alpha=1))
    saved = Saved(catalogue=Catalogue().with_entry("t", live))
    saved = saved.started_with([Table("t", storage="disk", min_size=9)], 2)
    wanted = Table("t", "prioritized", 2_000_000, alpha=1, storage="disk", min_size=9)
    assert dict(saved.catalogue.tables(saved.configured)["t"]) == dict(wanted)
