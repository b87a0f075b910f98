"""Limits on memory hold for open episodes, huge pages and padding too."""

import json

import numpy as np
import psutil
import pytest

from replay_client import Actor, Episodes, InvalidInputError, Learner, ReplayError
from replay_common.limits import MIB
from replay_server import Server, Table
from tests.support import episode, eventually, raises_naming, run_python
from tests.support.cgroups import memory_cap
from tests.support.shards import Shards, full_disk

pytestmark = pytest.mark.layouts(1)


@pytest.mark.table(kind="episodic", max_bytes=2_000_000)
@pytest.mark.parametrize("width", [1000, 4000])
def test_open_episodes_count_within_max_bytes(actor, table, width):
    rng, no = np.random.default_rng(0), np.zeros(20, bool)
    writer, steps = actor.writer(table, num_envs=20, autoreset="disabled"), 80_000 // width
    for _ in range(2):
        writer.reset(rng.integers(0, 256, (20, width), np.uint8))
        for step in range(1, steps + 1):
            obs = rng.integers(0, 256, (20, width), np.uint8)
            writer.step(np.zeros(20), obs, np.zeros(20), no | (step == steps), no)
            if step % 5 == 0:
                actor.flush()
                assert actor.info(table).bytes <= 2_000_000
    info = actor.info(table)
    assert (info.inserted, info.dropped) == (2 * 20 * steps, 0)
    assert info.size >= 20 * steps


def test_open_episodes_spare_another_tables_share():
    tables, noise = [Table("demos"), Table("episodes", "episodic")], np.ones((2000, 1000), np.uint8)
    with Shards(tables, 1, memory=132 * MIB) as shards, Actor(shards.addresses) as actor:
        actor.insert_batch("demos", noise)
        actor.flush()
        writer = actor.writer("episodes")
        writer.reset(noise[0])
        with raises_naming(InvalidInputError, "too large", "other tables keep"):
            for step in range(30_000):
                writer.step(0, noise[0], 0, False, False)
                if step % 500 == 0:
                    actor.flush()
        assert actor.info("demos").size == 2000


@pytest.mark.slow
def test_a_restart_gives_open_episodes_no_more_room(tmp_path):
    frames = np.zeros((400, 64, 64), np.uint8)
    frames[:, :20] = np.random.default_rng(0).integers(0, 256, (400, 20, 64))
    table = Table("t", "episodic", max_bytes=400_000)
    with Shards([table], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        writer = actor.writer("t")
        writer.reset(frames[0])
        with raises_naming(InvalidInputError, "too large"):
            for step, frame in enumerate(frames):
                writer.step(0, frame, 0, False, False)
                actor.flush()
                assert actor.info("t").bytes <= 400_000
                if step == 100:  # a refused write brings on a snapshot
                    with full_disk(shards.pid(0)), Learner(shards.addresses) as learner:
                        learner.update_priorities("t", [5], [1.0])
                    eventually(lambda: not any(tmp_path.rglob("journal-0000000000")))
                    shards.restart(0)
        assert step > 101


@pytest.mark.slow
def test_a_table_that_shares_the_memory_makes_room_for_a_queue():
    tables = [Table("work", "queue", stages=["a", "b"], compression="none"), Table("items")]
    megabytes = np.random.default_rng(0).integers(256, size=(40, MIB), dtype=np.uint8)
    shared = 0.6 * 50 * MIB
    with Shards(tables, 1, memory=150 * MIB) as shards, Actor(shards.addresses) as actor:
        actor.insert_batch("items", megabytes)
        actor.flush()
        assert actor.info("items").bytes > 0.9 * shared
        actor.insert_batch("work", {"data": megabytes[:10]})
        actor.flush()
        queue, items = actor.info("work"), actor.info("items")
        assert queue.size == 10 and shared - 2 * MIB < queue.bytes + items.bytes <= shared

        actor.insert_batch("items", megabytes)
        actor.flush()
        assert actor.info("items").size == items.size
        lease = actor.take("work", stage="a")
        with raises_naming(ReplayError, "no memory left", "max_started"):
            lease.ack({"data": megabytes[:25]}, sizes=[25])
        lease.ack({"data": megabytes[:11]}, sizes=[11])  # past its share
        assert (actor.info("work").size, actor.info("items").size) == (20, items.size - 10)


@pytest.mark.fresh_interpreters
@pytest.mark.slow
def test_many_small_fields_take_no_huge_page_each():
    others = set(psutil.Process().children())
    with Server([Table("one"), Table("many")]) as server, Actor(server.address) as actor:
        [shard] = set(psutil.Process().children()) - others
        actor.insert("one", 0)
        actor.flush()
        before = shard.memory_info().rss
        actor.insert("many", {f"field{number}": 0.0 for number in range(100)})
        actor.flush()
        assert shard.memory_info().rss - before < 20 * MIB, "a huge page each would be 200 MiB"


@pytest.mark.layouts(1, 3)
@pytest.mark.table(kind="episodic", capacity=40_000)
def test_padding_counts_toward_the_limit_of_a_batch(actor, learner, table):
    for steps in [10_000] + [1] * 63:
        actor.insert_episode(table, episode(0, steps) | {"obs": np.zeros((steps + 1, 2000), "u1")})
    actor.flush()
    with raises_naming(InvalidInputError, "bytes in one batch", "packed=True"):
        learner.sample(table, 64, view=Episodes(), replace=False)
    batch = learner.sample(table, 64, view=Episodes(packed=True), replace=False)
    assert len(batch.data["action"]) == 10_063


@pytest.mark.slow
@pytest.mark.fresh_interpreters
def test_a_shard_lives_within_a_real_cap(tmp_path):
    """Every table overflows, open episodes take most of the room, and then all is restored."""
    script = """
        import json, os, pathlib, sys
        import numpy as np, psutil
        from replay_client import Actor, Learner
        from replay_server import Server, Table

        def move(process, to):
            pathlib.Path(to).write_text(str(process))

        def capped_server():
            move(os.getpid(), sys.argv[1])  # so that its shard starts under the cap
            server = Server([Table("wide"), Table("episodes", "episodic")], data_dir=sys.argv[2])
            move(os.getpid(), pathlib.Path(sys.argv[1]).parents[1] / "cgroup.procs")
            return server

        def counters(client):
            infos = map(client.info, client.tables())
            return [[info.inserted, info.size, info.bytes] for info in infos]

        noise = np.random.default_rng(0).integers(0, 256, (100, 20, 10_000), np.uint8)
        no, zeros = np.zeros(20, bool), np.zeros(20)
        with capped_server() as server, Actor(server.address) as actor:
            [shard] = psutil.Process().children()
            for _ in range(200):
                actor.insert_batch("wide", {n: noise[:, n % 20, :100] for n in range(100)})
            writer = actor.writer("episodes", num_envs=20, autoreset="disabled")
            for _ in range(3):
                writer.reset(noise[0])
                for step in range(1, 301):
                    writer.step(zeros, noise[step % 100], zeros, no | (step == 300), no)
            actor.flush()
            before, survived = counters(actor), shard.is_running()
        with capped_server() as server, Learner(server.address) as learner:
            print(json.dumps([survived, before, counters(learner)]))
    """
    with memory_cap(320 * MIB) as members:
        survived, before, after = json.loads(run_python(script, members, tmp_path))
    assert survived
    assert [inserted for inserted, _, _ in before] == [20_000, 18_000]
    assert 100 * MIB < sum(held for _, _, held in before) <= 0.6 * 220 * MIB
    assert after == before
