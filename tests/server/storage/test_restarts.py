"""A restart is invisible: real shards come back with all that clients could see before."""

import json
import signal

import numpy as np
import pytest

from replay_client import Actor, Learner, Transitions
from replay_client.reading import read_pages
from replay_common.limits import MIB
from replay_server import Server, Table
from tests.server.storage import mixture
from tests.server.storage.mixture import TABLES, Mixture, contents, drawn_keys
from tests.support import KINDS, SEED, run_released
from tests.support.shards import Shards

TIGHT = 132 * MIB  # leaves the tables 19 MiB
MUTABLE = [
    Table("capped", "prioritized", max_bytes=6_000_000, mutable=["reward"]),
    Table("frames"),
    Table("episodes", "episodic", mutable=["action", "reward"]),
    Table("items", "prioritized", capacity=3000),
    Table("rewritten", max_bytes=3_000_000, mutable=["obs.frame"]),
]


def write_back(learner, rng):
    """Enough of the frames to bring on snapshots, which go on while more of them come."""
    keys = learner.sample("capped", 200).keys
    learner.update("capped", keys, {"reward": rng.random(200)})
    if learner.info("episodes").size:  # or open episodes have taken all its room
        keys = learner.sample("episodes", 200, view=Transitions()).keys
        learner.update("episodes", keys, {"action": keys % 1000})
    for _ in range(5):
        keys = learner.sample("rewritten", 1000, fields=["action"]).keys
        frames = rng.integers(0, 256, (1000, 48, 48), np.uint8)
        learner.update("rewritten", keys, {"obs": {"frame": frames}})


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_restart_changes_nothing(tmp_path, count):
    names, everyone = [table.name for table in MUTABLE], range(count)
    memory = TIGHT + 5_000_000  # so that "rewritten" takes nothing from the others
    with (
        Shards(MUTABLE, count, tmp_path, memory=memory) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses, seed=SEED) as learner,
    ):
        traffic, rng = Mixture(actor, learner, SEED), np.random.default_rng(SEED)
        for name in names[:3]:  # so that every seed reaches the limits
            traffic.play(name, 256, 60 * count)
        traffic.play("rewritten", 256, 8 * count)
        for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL):
            for _ in range(15):
                traffic.act()
            traffic.play("rewritten", 256, 1)
            traffic.flush()
            write_back(learner, rng)
            traffic.flush()
            keys = {name: drawn_keys(learner, name) for name in names}
            before = {name: contents(learner, name) for name in names}
            shards.kill(*everyone, how=how)
            shards.start(*everyone)
            with Learner(shards.addresses, seed=SEED) as later:
                assert {name: contents(later, name) for name in names} == before
                for name in names:
                    now = drawn_keys(later, name)
                    assert now | keys[name] == keys[name] | now
                    assert not now or now.keys() & keys[name].keys()
        assert all(before[name][0]["evicted"] for name in names[:3])
        assert 2_500_000 < sum(shard["bytes"] for shard in before["rewritten"]) <= 3_000_000
    for name in ("capped", "rewritten"):
        assert any(tmp_path.glob(f"*/table-{name}-*/rows-*")), "no snapshot was taken"


def test_steps_evicted_for_another_table_stay_gone(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1000), np.uint8)
    with Shards([Table("first"), Table("second")], 1, tmp_path, memory=TIGHT) as shards:
        with Actor(shards.addresses) as actor:
            for table, batches in [("first", 18), ("second", 8)]:
                for _ in range(batches):
                    actor.insert_batch(table, noise)
                actor.flush()
            before = [actor.info(table) for table in actor.tables()]
        assert before[0].evicted > 5000 and before[1].evicted == 0
        shards.restart(0)
        with Actor(shards.addresses) as actor:
            assert [actor.info(table) for table in actor.tables()] == before


@pytest.mark.slow
def test_fields_of_any_size_share_the_memory_and_outlive_a_kill(tmp_path):
    fields = {"ragged": ["obs.tokens"], "jpeg": ["obs.camera"]}
    tables, rng = [Table(kind, kind, **fields) for kind in KINDS], np.random.default_rng(SEED)

    def observations():
        return {
            "task": rng.choice(["", "fold the shirt", "plie la chemise à rayures"], 8),
            "tokens": [rng.integers(9, size=n) for n in rng.choice([0, 1, 3, 8000], 8)],
            "camera": np.full((8, 8, 8), rng.integers(3), np.uint8),
        }

    def held(learner, table):
        pages = read_pages(learner, table, 0)
        return learner.info(table), [[each.tolist() for each in p.steps.columns] for p in pages]

    with Shards(tables, 1, tmp_path, memory=TIGHT) as shards, Actor(shards.addresses) as actor:
        writers = [actor.writer(kind, num_envs=8, autoreset="next_step") for kind in KINDS]
        for writer in writers:
            writer.reset(observations())
        for step in range(1, 96):  # which leaves episodes open
            ended, actions = np.full(8, step % 10 == 0), [bytes(n) for n in range(8)]
            for writer in writers:
                writer.step(actions, observations(), np.zeros(8), ended, ended)
            actor.flush()
        with Learner(shards.addresses) as learner:
            before = [held(learner, kind) for kind in KINDS]
        shards.restart(0)
        with Learner(shards.addresses) as learner:
            for kind, (info, steps) in zip(KINDS, before, strict=True):
                assert learner.info(kind) == info
                same = held(learner, kind)[1] == steps  # too large for pytest to compare
                assert same, kind
    assert all(info.evicted for info, _ in before)
    assert 17 * MIB < sum(info.bytes for info, _ in before) < 19.2 * MIB


@pytest.mark.slow
def test_what_the_release_wrote_with_doubled_chunks_opens_whole(tmp_path):
    script = """
        import json, pathlib, runpy, sys
        from replay_client import Actor, Learner
        from replay_server import Server
        mixture = runpy.run_path(sys.argv[1])
        tables, folder = mixture["TABLES"][:1], pathlib.Path(sys.argv[2])
        with Server(tables, data_dir=folder) as server:
            with Actor(server.address) as actor, Learner(server.address) as learner:
                traffic = mixture["Mixture"](actor, learner, 0)
                traffic.play("capped", 256, 60)
                for _ in range(3):  # until the rows are in a snapshot, and in no journal
                    journals = set(folder.rglob("journal-*"))
                    while journals & set(folder.rglob("journal-*")):
                        traffic.update("capped", 200)
            with Learner(server.address) as learner:
                print(json.dumps(mixture["contents"](learner, "capped")))
    """
    [written] = json.loads(run_released(script, mixture.__file__, tmp_path))
    with Server(TABLES[:1], data_dir=tmp_path) as server, Learner(server.address) as learner:
        [opened] = contents(learner, "capped")
    assert written["evicted"] > 0
    assert opened == written
