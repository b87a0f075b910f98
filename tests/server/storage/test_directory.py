"""A data directory under real shard processes."""

import shutil

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Learner, ReplayError, ReplayTimeoutError
from replay_common.steps import TERMINATED, TRUNCATED
from replay_server import Server, Table
from tests.server.storage.inline import files
from tests.support import PATIENCE, assert_identical, eventually, free_port, raises_naming
from tests.support.shards import Shards, full_disk, play, stored_runs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("fsync", ["second", "always", "never"])
def test_items_keys_and_priorities_survive_a_kill(tmp_path, fsync):
    item = {"bytes": np.array([0, 255], np.uint8), "large": np.int64(2**53 + 1)}
    table = Table("../odd name/ü", "prioritized", alpha=1, epsilon=0)
    with (
        Server([table], data_dir=tmp_path, fsync=fsync) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        actor.insert(table.name, item)
        actor.insert(table.name, item)
        actor.flush()
        before = learner.sample(table.name, 200)
        learner.update_priorities(table.name, [before.keys.max()], [3.0])
        learner.flush()
        server._launcher._shards[0].process.kill()
        eventually(
            lambda: server._launcher._shards[0].process.poll() is None and learner.info(table.name)
        )
        after = learner.sample(table.name, 200)
        assert_identical(after.data, before.data)
        assert after.data["large"][0] == 2**53 + 1
        chances = dict(zip(after.keys.tolist(), after.probabilities.tolist(), strict=True))
        assert chances == {before.keys.min(): 0.25, before.keys.max(): 0.75}
        assert learner.info(table.name).sampled == 400
    assert [path.name for path in tmp_path.iterdir()] == ["shard-0"]


def test_changed_settings_are_refused_by_value_with_the_data_untouched(tmp_path):
    with Server([Table("t", "prioritized")], shards=2, data_dir=tmp_path) as server:
        with Actor(server.address) as actor:
            actor.insert_batch("t", np.arange(9))
        with raises_naming(ReplayError, "another server"):
            Server([Table("t", "prioritized")], shards=2, data_dir=tmp_path)
    stored = files(tmp_path)
    for table, shards, values in [
        (Table("t", "episodic"), 2, ["prioritized", "episodic"]),
        (Table("t", "prioritized"), 3, ["2 shards", "3 shards"]),
    ]:
        with raises_naming(InvalidInputError, *values):
            Server([table], shards=shards, data_dir=tmp_path)
        assert files(tmp_path) == stored


def test_on_a_full_disk_inserts_are_refused_and_draws_go_on(tmp_path, caplog):
    with (
        Shards([Table("t", "prioritized", alpha=1, epsilon=0)], 1, tmp_path) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses) as learner,
    ):
        actor.insert_batch("t", np.arange(2))
        actor.flush()
        with full_disk(shards.pid(0)):
            actor.insert_batch("t", np.arange(100, 107))
            with raises_naming(ReplayError, "7 steps", "disk"):
                actor.flush()
            batch = learner.sample("t", 100)
            learner.update_priorities("t", batch.keys, 1 + 2 * batch.data)
            learner.flush()
            assert "memory only" in caplog.text
            assert set(learner.sample("t", 100).probabilities) == {0.25, 0.75}
        actor.insert("t", 2, priority=4)
        actor.flush()
        eventually(lambda: not any(tmp_path.rglob("journal-0000000000")))  # a snapshot caught up
        shards.restart(0)
        batch = learner.sample("t", 300)
        assert dict(zip(batch.data, batch.probabilities, strict=True)) == {
            0: 1 / 8,
            1: 3 / 8,
            2: 0.5,
        }


@pytest.mark.parametrize("kind", ["uniform", "episodic"])
def test_an_episode_whose_ending_a_full_disk_refused_is_truncated(tmp_path, kind):
    with Shards([Table("t", kind)], 1, tmp_path) as shards, Actor(shards.addresses) as actor:
        writer = actor.writer("t")
        writer.reset(0)
        play(writer, 0, 3)
        actor.flush()
        with full_disk(shards.pid(0)), raises_naming(ReplayError, "1 steps", "disk"):
            play(writer, 3, 4, terminated=True)
            actor.flush()
        writer.reset(10)
        play(writer, 10, 11, terminated=True)
        actor.flush()
        for _ in range(2):
            runs = [(run.obs, run.ending) for run in stored_runs(shards.addresses, "t")]
            assert runs == [([0, 1, 2, 3], TRUNCATED), ([10, 11], TERMINATED)]
            shards.restart(0)


@pytest.mark.parametrize("rows", [8, 4000], ids=["small requests", "large requests"])
def test_the_disk_holds_at_most_three_tables_and_a_constant(tmp_path, rows):
    def on_disk():
        sizes = {}
        for path in tmp_path.rglob("*"):
            try:
                sizes[path.stat().st_ino] = path.stat().st_size
            except FileNotFoundError:
                continue
        return sum(sizes.values())

    batch, most = np.random.default_rng(0).random((rows, 250)), 0
    with Server([Table("t", capacity=5000)], data_dir=tmp_path) as server:
        with Actor(server.address) as actor:
            for number in range(min(120_000 // rows, 5000)):
                actor.insert_batch("t", batch)
                actor.flush()
                most = max(most, on_disk()) if rows * number % 800 == 0 else most
            held = actor.info("t").bytes
        assert held <= most <= 3 * held + 150e6
        eventually(lambda: on_disk() <= 3 * held + 20e6)


@pytest.mark.parametrize("lost", ["shard-1", "shard-1/table-*"])
def test_a_missing_folder_stops_the_start(tmp_path, lost):
    with (
        Server([Table("t")], shards=2, data_dir=tmp_path) as server,
        Actor(server.address) as actor,
    ):
        actor.insert_batch("t", np.arange(100))
    [folder] = tmp_path.glob(lost)
    shutil.rmtree(folder)
    with raises_naming(ReplayError, folder.name, "missing", "salvage"):
        Server([Table("t")], shards=2, data_dir=tmp_path)
    with (
        Server([Table("t")], shards=2, data_dir=tmp_path, salvage=True) as server,
        Actor(server.address) as actor,
    ):
        assert [shard.size for shard in actor.info("t").shards] == [50, 0]


def test_a_restarted_shard_remembers_what_a_lost_one_held(tmp_path):
    with Shards([Table("t", capacity=100, min_size=80)], 2, tmp_path) as shards:
        with Actor(shards.addresses) as actor:
            actor.insert_batch("t", np.arange(100))
        [journal] = tmp_path.glob("shard-0/table-*/journal-*")
        heard = np.array([[0, 50], [0, 0]], "<u8").tobytes()
        eventually(lambda: heard in journal.read_bytes())
        shards.kill(1)
        shards.restart(0)
        with Learner(shards.addresses[0]) as learner:
            assert len(learner.sample("t", 4, timeout=5).keys) == 4


def test_clients_take_up_the_settings_of_a_restarted_server(tmp_path):
    where = {"port": free_port(), "data_dir": tmp_path}
    address = f"127.0.0.1:{where['port']}"
    with Actor(address) as actor, Learner(address) as learner:
        with Server([Table("t", capacity=10, samples_per_insert=1, tolerance=5)], **where):
            actor.insert_batch("t", np.arange(4))
            actor.flush()
            learner.sample("t", 1)
        with Server([Table("t", capacity=40, samples_per_insert=100, tolerance=5)], **where):
            actor.insert_batch("t", np.arange(3))
            for _ in range(30):
                learner.sample("t", 10, timeout=PATIENCE)
            with raises_naming(ReplayTimeoutError, "samples_per_insert=100"):
                learner.sample("t", 10, timeout=0.1)
                learner.sample("t", 10, timeout=0.1)
            with raises_naming(ReplayTimeoutError, "needs 20"):  # and not refused for capacity
                learner.sample("t", 20, replace=False, timeout=0.1)
