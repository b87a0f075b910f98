"""Changes reach a shard that was down, and outlive restarts."""

import signal

import numpy as np
import psutil
import pytest

from replay_client import Actor, Admin, InvalidInputError, Learner, ReplayError
from replay_client.reading import table_spec
from replay_server import Server, Table
from tests.admin.test_tables import counters, fill
from tests.support import assert_names, eventually, keys_and_chances, raises_naming
from tests.support.shards import Shards, full_disk, is_up, stored_items

TABLES = [Table(name, capacity=90) for name in ("cleared", "dropped", "altered", "thinned")]


def folders(data_dir, name):
    return list(data_dir.glob(f"shard-*/*table-{name}-*"))


@pytest.mark.slow
@pytest.mark.parametrize("down", [0, 2])
def test_a_shard_that_was_down_comes_back_changed(tmp_path, caplog, down):
    with Shards(TABLES, 3, tmp_path) as shards, Admin(shards.addresses) as admin:
        with Actor(shards.addresses) as actor, Learner(shards.addresses) as learner:
            for table in TABLES:
                fill(actor, table.name, range(30))
            keys, _ = keys_and_chances(learner, "thinned", 30)
            learner.sample("cleared", 100)
        shards.kill(down)
        admin.clear("cleared")
        admin.drop("dropped")
        admin.alter("altered", capacity=9)
        admin.create("created")
        assert admin.delete("thinned", keys[:6]) == 4
        assert_names(caplog.text, f"shard {down}", "when it is back")
        with Actor(shards.addresses) as actor:
            fill(actor, "created", range(4))
        shards.start(down)

        for _ in range(2):
            with Admin(shards.addresses[down]) as fresh:
                assert set(fresh.tables()) == {"cleared", "altered", "thinned", "created"}
                assert counters(fresh, "cleared") == {}
                assert all(shard.up for shard in fresh.info("created").shards)
            assert stored_items(shards.addresses, "altered") == list(range(21, 30))
            assert stored_items(shards.addresses, "thinned") == list(range(6, 30))
            assert stored_items(shards.addresses, "created") == list(range(4))
            assert not folders(tmp_path, "dropped")
            shards.restart(0, 1, 2)


@pytest.mark.slow
def test_a_frozen_shard_clears_before_it_takes_later_steps():
    with Shards([Table("t")], 2) as shards, Actor(shards.addresses) as actor:
        fill(actor, "t", range(4))
        with Admin(shards.addresses, connect_timeout=1) as admin:
            admin.tables()
            shards.freeze(1)
            admin.clear("t")
        actor.insert_batch("t", np.arange(4, 8))
        shards.heal()
        actor.flush()
        shards.meet()
        assert stored_items(shards.addresses, "t") == [4, 5, 6, 7]


@pytest.mark.slow
def test_changes_that_shards_made_apart_are_all_kept(tmp_path):
    with Shards(TABLES, 2, tmp_path) as shards:
        with Actor(shards.addresses) as actor:
            fill(actor, "cleared", range(4))
        shards.kill(0)
        with Admin(shards.addresses[1]) as admin:
            admin.clear("cleared")
            admin.alter("cleared", min_size=70)
        shards.kill(1)
        shards.start(0)
        with Admin(shards.addresses[0]) as admin:
            admin.alter("cleared", capacity=50)
        shards.start(1)
        shards.meet()
        for address in shards.addresses:
            with Admin(address) as admin:
                eventually(lambda admin=admin: not counters(admin, "cleared"))
                spec = table_spec(admin, "cleared")
            assert (spec.min_size, spec.capacity) == (50, 50)  # since 70 could never be reached


def test_a_lone_shard_without_a_data_dir_keeps_its_tables_through_a_crash():
    before = set(psutil.Process().children())
    with Server([Table("old")]) as server, Admin(server.address) as admin:
        admin.create("new", capacity=7)
        admin.drop("old")
        [shard] = set(psutil.Process().children()) - before
        shard.send_signal(signal.SIGKILL)
        eventually(lambda: not shard.is_running())
        assert (admin.tables(), admin.info("new").capacity) == (["new"], 7)


@pytest.mark.slow
def test_what_was_set_live_stands_unless_the_config_changes_it(tmp_path):
    def start(*tables):
        with Server(tables, data_dir=tmp_path) as server, Admin(server.address) as admin:
            specs = {name: table_spec(admin, name) for name in admin.tables()}
            sizes = {name: admin.info(name).size for name in specs}
        return {name: (each.capacity, each.alpha, sizes[name]) for name, each in specs.items()}

    first, gone = Table("t", "prioritized", 100), Table("gone")
    with Server([first, gone], data_dir=tmp_path) as server, Admin(server.address) as admin:
        admin.alter("t", capacity=200, alpha=1)
        admin.create("live", capacity=5)
        with Actor(server.address) as actor:
            for name in "t", "gone", "live":
                fill(actor, name, range(3))
        admin.drop("gone")
    assert start(first, gone) == {"t": (200, 1, 3), "live": (5, 0.6, 3)}
    changed = Table("t", "prioritized", 300), Table("live", capacity=9)
    assert start(*changed) == {"t": (300, 1, 3), "live": (9, 0.6, 3)}
    assert start(first, gone) == {"t": (100, 1, 3), "live": (9, 0.6, 3), "gone": (10**6, 0.6, 0)}


@pytest.mark.slow
def test_a_restart_takes_another_kind_and_alpha(tmp_path):
    def chances(table, items=(), priorities=None):
        with Server([table], data_dir=tmp_path) as server, Learner(server.address) as learner:
            if items:
                with Actor(server.address) as actor:
                    fill(actor, "t", items, priorities)
            return keys_and_chances(learner, "t", learner.info("t").size)[1]

    assert chances(Table("t"), [0], [50]) == pytest.approx([1])
    rooted = Table("t", "prioritized", alpha=0.5, epsilon=0)
    assert chances(rooted, [1], [9]) == pytest.approx([1 / 4, 3 / 4])
    assert chances(Table("t", "prioritized", alpha=1, epsilon=0)) == pytest.approx([0.1, 0.9])


@pytest.mark.slow
def test_a_change_that_cannot_be_saved_is_not_made(tmp_path):
    with Shards(TABLES, 1, tmp_path) as shards, Admin(shards.addresses) as admin:
        with Actor(shards.addresses) as actor:
            fill(actor, "cleared", range(3))
        with full_disk(shards.pid(0)), raises_naming(ReplayError, "data_dir", "too large"):
            admin.clear("cleared")
        shards.restart(0)
        eventually(lambda: is_up(admin, "cleared", 0))
        assert admin.info("cleared").size == 3


@pytest.mark.parametrize("harm", ["damaged", "missing"])
def test_a_lost_catalogue_stops_the_start(tmp_path, harm):
    with Server([], data_dir=tmp_path) as server, Admin(server.address) as admin:
        admin.create("live")
    path = tmp_path / "shard-0" / "catalogue"
    path.write_bytes(path.read_bytes()[:-9]) if harm == "damaged" else path.unlink()
    with raises_naming(ReplayError, "catalogue", harm, "salvage"):
        Server([], data_dir=tmp_path)
    assert folders(tmp_path, "live")


def test_a_new_table_takes_no_memory_that_another_is_using():
    with Shards([Table("t")], 1, memory=132 << 20) as shards, Admin(shards.addresses) as admin:
        with Actor(shards.addresses) as actor:
            fill(actor, "t", np.zeros((10_000, 100)))
        with raises_naming(InvalidInputError, "evict", "'t'", "max_bytes"):
            admin.create("greedy", max_bytes="1GB")
        admin.create("modest", max_bytes="5MB")
        with raises_naming(InvalidInputError, "evict", "'t'"):
            admin.alter("modest", max_bytes="1GB")
        assert admin.info("t").size == 10_000
