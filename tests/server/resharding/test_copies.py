"""A real cluster's data is resharded, and a real cluster opens the copy."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from replay_client import Actor, Admin, Learner, Transitions
from replay_client.reading import StatsReader, read_groups, table_spec
from replay_server import Server, Table
from replay_server.resharding import new_part, parts, spool
from replay_server.storage.catalogue import read_catalogue
from tests.server.queue.rows import FIRST_FIELDS, data_of, queue_table, row
from tests.server.resharding.contents import contents, files_in, reshard
from tests.server.storage import format_1, format_2, queue_2, written_2
from tests.support import KINDS, PATIENCE, PeerCluster, episode, eventually, write_episode
from tests.support.shards import Shards, is_up, pages, play, stored_items, stored_runs

STORED = Path(format_1.__file__).parent
slow = pytest.mark.slow


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


def roomy(table):
    return table.model_copy(update={"capacity": 10 * table.capacity})


def without_leases(tables):
    """A group that was leased keeps its place, and its next delivery has the next number."""
    for table in tables.values():
        if "groups" in table:
            table["groups"] = [(stage, *rest) for stage, _, *rest in table["groups"]]
    return tables


@pytest.mark.parametrize(
    ("stored", "tables", "before", "after"),
    [
        ("format-1", format_1.TABLES, 2, 3),
        pytest.param("format-2", format_1.TABLES, 2, 1, marks=slow),
        pytest.param("fields-2", [format_2.TABLE], 1, 2, marks=slow),
        pytest.param("written-2", [written_2.TABLE], 1, 2, marks=slow),
        pytest.param("queue-2", [queue_2.TABLE], 1, 3, marks=slow),
    ],
)
def test_every_earlier_format_is_resharded_whole(old, new, stored, tables, before, after):
    files = files_in(shutil.copytree(STORED / stored, old))
    reshard(old, new, after)
    assert files_in(old) == files
    with Server(tables, shards=before, data_dir=old) as server:
        expected = without_leases(contents(server.address))
    with Server(list(map(roomy, tables)), shards=after, data_dir=new) as server:
        assert without_leases(contents(server.address)) == expected
    assert all(table["size"] for table in expected.values())


def observation(number):
    frame = np.full((48, 48), number % 251, np.uint8)
    return format_2.observation(number % 251) | {"frame": frame, "number": number}


def fill(address, tables):
    """Interleaved episodes, of which the oldest are evicted; then draws, updates and deletions."""
    with Actor(address) as actor, Learner(address, seed=1) as learner, Admin(address) as admin:
        for table in tables:
            writers = [actor.writer(table) for _ in range(4)]
            for step in range(45):
                for number, writer in enumerate(writers):
                    obs, length = 1000 * number + step, (3, 5, 9, 15)[number]
                    if step % length == 0:
                        writer.reset(observation(obs))
                    ends = step % length == length - 1
                    flags = ends and number < 2, ends and number >= 2
                    writer.step(-obs, observation(obs + 1), obs, *flags, priority=obs / 7)
            actor.flush()
            batch = learner.sample(table, 40, view=Transitions())
            learner.update_priorities(table, [*batch.keys, 5], np.arange(41) / 3)
            learner.update(table, batch.keys, {"reward": -batch.data["reward"]})
            learner.flush()
            assert admin.delete(table, batch.keys[:2])


@slow
def test_every_kind_and_field_keeps_its_steps_and_counters(old, new, monkeypatch):
    monkeypatch.setattr(spool, "_ROUND_BYTES", 40_000)
    monkeypatch.setattr(new_part, "_BLOCK_BYTES", 20_000)
    fields = {"ragged": ["obs.tokens"], "jpeg": ["obs.camera"], "mutable": ["reward"]}
    written = fields | {"mutable": ["reward", "obs.frame"]}
    tables = [
        *(Table(kind, kind, 150, **fields) for kind in ("prioritized", "episodic")),
        Table("on disk", "episodic", 150, storage="disk", compression="none", **fields),
        Table("on disk, written", "uniform", 150, storage="disk", **written),
    ]
    names = [table.name for table in tables]
    with Server(tables, shards=2, data_dir=old) as server:
        fill(server.address, names)
        with Learner(server.address) as learner:
            keys = {name: learner.sample(name, 100).keys for name in names}
            sizes = {name: learner.info(name).bytes for name in names}
        expected = contents(server.address)
    assert all(table["evicted"] and table["deleted"] for table in expected.values())
    reshard(old, new, 3)
    assert len({path.parent for path in new.glob("*/*/segment-*")}) == 6
    with Server(list(map(roomy, tables)), shards=3, data_dir=new) as server:
        assert contents(server.address) == expected
        # Eviction takes an episodic table's episodes to lie one after the other.
        assert all(page.steps.stamps is None for _, page in pages(server.address, "episodic"))
        with Admin(server.address) as admin:
            for name in names:
                assert admin.delete(name, keys[name]) == 0
                info = admin.info(name)
                assert info.bytes < 1.3 * sizes[name]  # a value that steps share is on more shards
                assert np.ptp([shard.size for shard in info.shards]) <= 4


@slow
def test_a_full_table_goes_on_as_it_would_have(old, new, monkeypatch):
    """Its oldest go first, and its newest item, highest priority and lead are the same."""
    monkeypatch.setattr(spool, "_ROUND_BYTES", 3000)
    monkeypatch.setattr(parts, "slots_for", lambda *_: 7)  # too few for the journal's steps
    ratio = {"samples_per_insert": 2, "tolerance": 1e6}
    tables = [Table("t", "prioritized", 120, alpha=1, epsilon=0, **ratio)]

    def lead(client):
        reader = StatsReader(client)
        leads = {each.tables[0].info.lead for each in reader.read().values()}
        reader.close()
        return leads

    with Server(tables, shards=2, data_dir=old) as server, Actor(server.address) as actor:
        for number in range(200):
            actor.insert("t", number, priority=9.5 if number == 3 else 1)
        actor.flush()
        with Learner(server.address) as learner, Admin(server.address) as admin:
            learner.sample("t", 25)
            eventually(lambda: lead(admin) == {2 * 199 - 25})
            admin.alter("t", samples_per_insert=3)
        with Learner(server.address) as learner:
            learner.sample("t", 11)
            eventually(lambda: lead(learner) == {-11})
            learner.publish({"w": np.arange(3)})
            version = learner.publish({"w": np.arange(4)})
    reshard(old, new, 3)
    with Server(tables, shards=3, data_dir=new) as server, Actor(server.address) as actor:
        assert lead(actor) == {-11}
        assert stored_items(server.address, "t") == list(range(80, 200))
        assert actor.weights(timeout=PATIENCE)[0] == version
        with Learner(server.address) as learner:
            assert learner.last("t") == 199
        actor.insert_batch("t", np.arange(200, 260))
        actor.flush()
        held = stored_items(server.address, "t")
        assert held[0] >= 138 and held[2:] == list(range(142, 260))
        priorities = [page.steps.priorities for _, page in pages(server.address, "t")]
        assert sorted(np.concatenate(priorities)) == [1] * 60 + [9.5] * 60


@slow
def test_compressed_items_take_no_more_room_and_keep_their_ages(old, new):
    names, numbers = ("memory", "disk"), np.arange(480)
    tables = [Table(name, capacity=480, storage=name) for name in names]
    with Server(tables, shards=2, data_dir=old) as server, Actor(server.address) as actor:
        for name in names:
            actor.insert_batch(name, (numbers, numbers[:, None].repeat(512, 1)))
        actor.flush()
        expected, sizes = contents(server.address), {n: actor.info(n).bytes for n in names}
    reshard(old, new, 3)
    with Server(tables, shards=3, data_dir=new) as server, Actor(server.address) as actor:
        assert contents(server.address) == expected
        for name in names:
            assert actor.info(name).bytes < 1.1 * sizes[name]
            actor.insert_batch(name, (numbers[:240] + 480, np.zeros((240, 512), int)))
            actor.flush()
            assert min(page.columns()[0].min() for _, page in pages(server.address, name)) > 200


@slow
def test_a_killed_clusters_open_episodes_are_kept_as_truncated(old, new, monkeypatch):
    """One of them lost its shard and went on at the other, and its two pieces now meet."""
    monkeypatch.setattr(spool, "_ROUND_BYTES", 400)
    monkeypatch.setattr("replay_client.writing.dealer._MOVE_AFTER", 0)
    tables = [Table(name, name) for name in KINDS]
    with Shards(tables, 2, old) as shards:
        actor = Actor(shards.addresses)
        for kind in "prioritized", "episodic":
            actor.insert_episode(kind, episode(0, 5))
            for first in 100, 200, 300:
                write_episode(actor.writer(kind), first, 4, ending=None)
        write_episode(writer := actor.writer("uniform"), 0, 10, ending=None)
        actor.flush()
        [piece] = stored_runs(shards.addresses, "uniform")
        shards.kill(piece.shard)
        eventually(lambda: not is_up(actor, "uniform", piece.shard))
        play(writer, 10, 20)
        actor.flush()
        shards.kill(1 - piece.shard)
        actor._session._disconnect()
    reshard(old, new, 1)
    with Server(tables, data_dir=new) as server, Learner(server.address) as learner:
        for kind in "prioritized", "episodic":
            runs = stored_runs(server.address, kind)
            assert [(len(run.obs), run.ending) for run in runs] == [(6, 1), (5, 2), (5, 2), (5, 2)]
        runs = stored_runs(server.address, "uniform")
        assert [run[1:] for run in runs] == [(0, [*range(11)], 2), (10, [*range(10, 21)], 2)]
        assert learner.info("uniform").episodes == 2


@slow
def test_a_queue_moves_home_with_its_leases_back_in_line(old, new):
    def keys(client):
        return {key for _, page in read_groups(client, "t") for key in page.keys.tolist()}

    tables = [queue_table(order="lifo", lease=600)]
    with Shards(tables, 2, old) as shards:
        actor, learner = Actor(shards.addresses), Learner(shards.addresses)
        for number in range(8):
            data = data_of([row(FIRST_FIELDS, 10 * number + each) for each in range(2)])
            actor.insert_group("t", data, priority=number % 3, version=number)
        actor.flush()
        learner.take("t", 3, stage="generate").ack()
        lease = learner.take("t", 2, stage="generate")
        expected, old_keys = contents(shards.addresses), keys(learner)
        shards.kill(0, 1)
        for client in actor, learner:
            client._session._disconnect()
    reshard(old, new, 3)
    groups = expected["t"]["groups"]
    groups[:2] = [(stage, delivery + 1, *rest) for stage, delivery, *rest in groups[:2]]
    with Server(tables, shards=3, data_dir=new) as server, Learner(server.address) as learner:
        assert contents(server.address) == expected
        assert [shard.size for shard in learner.info("t").shards] == [0, 0, 16]
        assert len(keys(learner) - old_keys) == 8
        with learner.take("t", 2, stage="generate") as again:
            assert again.data["id"].tolist() == lease.data["id"].tolist()


@slow
def test_changes_that_a_shard_missed_are_applied(old, new):
    names = "cleared", "dropped", "renewed", "thinned", "left out"
    tables = [Table(name) for name in names] + [Table("q", "queue")]  # whose home is shard 1
    with Shards(tables, 2, old) as shards:
        with Actor(shards.addresses) as actor, Admin(shards.addresses[::-1]) as admin:
            admin.create("made", "prioritized", 50, alpha=1, epsilon=0)
            for name in *names, "q", "made":
                actor.insert_batch(name, np.arange(10), np.arange(10) + 1.0)
        shards.set_tables([table for table in tables if table.name != "left out"])
        shards.restart(0, 1)
        with Learner(shards.addresses) as learner:
            batch = learner.sample("thinned", 10, replace=False)
        shards.kill(1)
        with Admin(shards.addresses) as admin:
            admin.delete("thinned", batch.keys[batch.data < 4])
            admin.alter("made", alpha=0.5, capacity=60)
            for name in "cleared", "q":
                admin.clear(name)
            for name in "dropped", "renewed":
                admin.drop(name)
            admin.create("renewed")
    reshard(old, new, 1)
    catalogue = read_catalogue(new / "shard-0").catalogue
    assert not catalogue.tasks and {entry.decider for entry in catalogue.entries.values()} == {0}
    assert not any(new.glob("*/table-dropped-*"))
    with Server(tables, data_dir=new) as server, Learner(server.address) as learner:
        sizes = {name: learner.info(name).size for name in learner.tables()}
        assert sizes == {
            "cleared": 0,
            "q": 0,
            "renewed": 0,
            "thinned": 6,
            "left out": 10,
            "made": 10,
        }
        assert stored_items(server.address, "thinned") == list(range(4, 10))
        assert (learner.info("thinned").deleted, learner.info("cleared").inserted) == (4, 0)
        assert table_spec(learner, "made").capacity == 60
        batch = learner.sample("made", 100)
        masses = np.sqrt(np.arange(10) + 1)
        assert batch.probabilities == pytest.approx(masses[batch.data] / masses.sum())


@slow
def test_a_running_clusters_checkpoint_goes_to_the_hosts_of_a_larger_one(old, new, tmp_path):
    with Server([Table("t")], data_dir=old) as server, Actor(server.address) as actor:
        actor.insert_batch("t", np.arange(10))
        actor.flush()
        with Admin(server.address) as admin:
            admin.checkpoint("first")
        actor.insert_batch("t", np.arange(10, 20))
        actor.flush()
        reshard(old / "checkpoints" / "first", tmp_path / "never served", 3)
    reshard(tmp_path / "never served", new, 2)
    for index in range(2):
        (tmp_path / f"host-{index}").mkdir()
        shutil.move(new / f"shard-{index}", tmp_path / f"host-{index}")
    flags = ["--data-dir", tmp_path / "host-{index}"]
    with PeerCluster({"t": {}}, tmp_path, shards=2, flags=flags) as cluster:
        assert stored_items(cluster.address, "t") == list(range(10))
