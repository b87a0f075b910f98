"""Checkpoints, and going back to one."""

import contextlib
import itertools
import shutil
from unittest import mock

import numpy as np
import pytest

from replay_client import (
    Actor,
    Admin,
    InvalidInputError,
    Learner,
    ReplayError,
    UnavailableError,
)
from replay_client.reading import read_pages
from replay_server import Server, Table
from replay_server.storage import going_back
from replay_server.storage.catalogue import read_catalogue
from tests.admin.test_tables import counters, fill
from tests.server.storage import format_1
from tests.server.storage.inline import files
from tests.server.storage.test_formats import STORED
from tests.support import PeerCluster, eventually, keys_and_chances, raises_naming
from tests.support.shards import Shards, full_disk, stored_items

TABLES = [Table("t", "prioritized", 8, alpha=1, epsilon=0), Table("work", "queue")]


@contextlib.contextmanager
def running(data_dir, tables=TABLES, shards=2, **settings):
    with Server(tables, shards=shards, data_dir=data_dir, **settings) as server:
        address = server.address
        with Admin(address) as admin, Actor(address) as actor, Learner(address) as learner:
            yield server, admin, actor, learner


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A data directory that went on after its checkpoint "first"."""
    with running(data_dir := tmp_path_factory.mktemp("saved")) as (_, admin, actor, learner):
        admin.create("live", capacity=4)
        fill(actor, "live", [5])
        fill(actor, "t", range(4), [1, 2, 3, 4])
        fill(actor, "work", range(3))
        learner.take("work").ack()
        learner.sample("t", 10)
        learner.publish({"step": np.array(1)})
        admin.checkpoint("first")

        fill(actor, "t", range(4, 20))
        learner.publish({"step": np.array(2)})
        admin.clear("work")
        admin.drop("live")
        admin.alter("t", alpha=0)
    return data_dir


@pytest.fixture
def data_dir(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "data")


def assert_is_first(server, admin, actor, learner):
    assert counters(admin, "t") == {"size": 4, "inserted": 4, "sampled": 10}
    assert keys_and_chances(learner, "t", 4)[1] == pytest.approx([0.1, 0.2, 0.3, 0.4])
    assert stored_items(server.addresses, "live") == [5]
    assert learner.take("work", 2).data.tolist() == [1, 2]
    assert actor.weights()[1]["step"] == 1


def test_a_restore_goes_back_once_and_keeps_what_it_replaces(data_dir, caplog):
    source = files(data_dir / "checkpoints" / "first")
    with running(data_dir, restore="first") as (server, admin, actor, learner):
        assert_is_first(server, admin, actor, learner)
        assert admin.checkpoints() == ["first", "before-first"]
        assert files(data_dir / "checkpoints" / "first") == source
        admin.remove_checkpoint("first")
        admin.checkpoint("first")  # Another of that name is no reason to go back again.
        source = files(data_dir / "checkpoints" / "first")
        fill(actor, "t", [50])
    with running(data_dir, restore="first") as (server, *_):
        assert stored_items(server.addresses, "t") == [0, 1, 2, 3, 50]
    assert "already" in caplog.text
    with running(data_dir, restore="before-first") as (server, admin, actor, _):
        assert stored_items(server.addresses, "t") == list(range(12, 20))
        assert (admin.tables(), actor.weights()[1]["step"]) == (["t", "work"], 2)
    assert files(data_dir / "checkpoints" / "first") == source


@pytest.mark.slow
def test_a_copy_of_a_checkpoint_brings_every_table_to_another_server(saved, tmp_path):
    backup = shutil.copytree(saved / "checkpoints" / "first", tmp_path / "backup")
    with running(tmp_path / "new", tables=[], restore=backup) as clients:
        assert_is_first(*clients)
        assert clients[1].checkpoints() == []


@pytest.mark.parametrize(
    ("harm", "facts"),
    [
        (lambda part: shutil.rmtree(part), ["incomplete", "shard-1"]),
        (lambda part: (part / "checkpoint.json").write_text("{"), ["incomplete", "damaged"]),
        (lambda part: next(part.glob("table-t-*/rows-*")).unlink(), ["incomplete", "rows"]),
        (lambda part: (part / "weights").write_text("short"), ["incomplete", "5 bytes"]),
    ],
)
def test_an_incomplete_checkpoint_is_refused(data_dir, harm, facts):
    harm(data_dir / "checkpoints" / "first" / "shard-1")
    before = files(data_dir)
    with raises_naming(InvalidInputError, *facts):
        Server(TABLES, shards=2, data_dir=data_dir, restore="first")
    assert files(data_dir) == before


def test_going_back_to_the_same_checkpoint_again_begins_another_timeline(data_dir):
    timelines = set()
    for _ in range(2):
        going_back.check_not_going_back(data_dir, range(2))
        going_back.go_back(data_dir, "first", range(2), 2, [])
        timelines |= {read_catalogue(each).catalogue.timeline for each in data_dir.glob("shard-*")}
    assert len(timelines) == 2


def test_a_restore_that_cannot_be_is_refused(data_dir, tmp_path):
    first, before = data_dir / "checkpoints" / "first", files(data_dir)
    for settings, facts in [
        ({"data_dir": data_dir, "restore": "frist"}, ["frist", "first"]),
        ({"data_dir": data_dir, "restore": data_dir}, ["incomplete", "checkpoint.json"]),
        ({"data_dir": tmp_path / "new", "restore": first, "shards": 3}, ["2 shards", "reshard"]),
        ({"restore": first}, ["data_dir"]),
    ]:
        with raises_naming(InvalidInputError, *facts):
            Server(TABLES, **{"shards": 2} | settings)
    assert files(data_dir) == before


@pytest.mark.slow
def test_a_restore_can_be_interrupted_at_any_step(saved, tmp_path):
    def comparable(folder):
        return {name: data for name, data in files(folder).items() if "checkpoint.json" not in name}

    def restore(folder):
        going_back.go_back(folder, "first", range(2), 2, ["t", "work"])

    with mock.patch("os.fsync"):
        restore(whole := shutil.copytree(saved, tmp_path / "whole"))
    outcomes = set()
    for step in itertools.count():
        folder = shutil.copytree(saved, tmp_path / str(step))
        sync = mock.Mock(side_effect=[None] * step + [KeyboardInterrupt])
        with mock.patch("os.fsync", sync), contextlib.suppress(KeyboardInterrupt):
            restore(folder)
        if sync.call_count == step:
            break
        with mock.patch("os.fsync"):
            try:
                going_back.check_not_going_back(folder, range(2))
                outcomes.add("untouched")
                assert files(folder) == files(saved)
            except ReplayError as error:
                outcomes.add("told")
                assert "interrupted" in str(error)
            restore(folder)
        assert comparable(folder) == comparable(whole)
    assert outcomes == {"untouched", "told"}


@pytest.mark.slow
def test_names_are_text_and_stay_inside(tmp_path):
    names = ["../../outside", str(tmp_path / "absolute"), "..", ".unfinished", "步 1%2F", "a\0\n"]
    with running(data_dir := tmp_path / "deep" / "data", TABLES[:1], 1) as (_, admin, actor, _):
        for number, name in enumerate(names):
            fill(actor, "t", [number])
            admin.checkpoint(name)
        assert admin.checkpoints() == names
        for name, fact in (names[0], "already"), ("x" * 201, "200 bytes"), ("", "name"):
            with raises_naming(InvalidInputError, fact):
                admin.checkpoint(name)
        next(data_dir.glob("checkpoints/%2Eunfinished/*/table-*/snapshot")).unlink()
        assert ".unfinished" not in admin.checkpoints()
        for name in names[1:]:
            admin.remove_checkpoint(name)
        with raises_naming(InvalidInputError, "no checkpoint", "outside"):
            admin.remove_checkpoint("..")
    assert [path.name for path in tmp_path.glob("*")] == ["deep"]
    assert {path.name for path in data_dir.glob("*")} == {"checkpoints", "shard-0"}
    with running(data_dir, TABLES[:1], 1, restore=names[0]) as (server, *_):
        assert stored_items(server.addresses, "t") == [0]


def room(folder):
    """Each file counts once, however many names it has."""
    stats = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({each.st_ino: each.st_size for each in stats}.values())


@pytest.mark.slow
def test_a_checkpoint_takes_room_only_for_what_the_table_has_lost(tmp_path):
    items = np.random.default_rng(0).integers(256, size=(100, 50_000), dtype=np.uint8)
    with running(tmp_path, [Table("t", capacity=100)], 1) as (_, admin, actor, _):
        fill(actor, "t", items)
        for name in "ab":
            admin.checkpoint(name)
        assert items.nbytes < room(tmp_path) < 1.05 * items.nbytes
        fill(actor, "t", ~items)
        admin.checkpoint("c")
        admin.clear("t")
        assert 2 * items.nbytes < room(tmp_path) < 2.1 * items.nbytes
        admin.remove_checkpoint("a")
        admin.remove_checkpoint("c")
        assert room(tmp_path) < 1.05 * items.nbytes
    with running(tmp_path, [], 1, restore="b") as (_, admin, *_):
        assert (np.concatenate([p.columns()[0] for p in read_pages(admin, "t", 0)]) == items).all()
        admin.remove_checkpoint("b")
        admin.drop("t")
        assert room(tmp_path) < 0.05 * items.nbytes


@pytest.mark.slow
def test_a_checkpoint_needs_every_shard_and_its_removal_does_not(tmp_path):
    with Shards(TABLES, 2, tmp_path) as shards, Admin(shards.addresses, connect_timeout=1) as admin:
        admin.checkpoint("old")
        with full_disk(shards.pid(1)), raises_naming(ReplayError, "shard 1", "new"):
            admin.checkpoint("new")
        shards.kill(1)
        with raises_naming(UnavailableError, "shard 1", "every shard"):
            admin.checkpoint("new")
        assert admin.checkpoints() == ["old"]
        admin.remove_checkpoint("old")
        shards.start(1)
        assert admin.checkpoints() == []
        assert not files(tmp_path / "checkpoints")
        admin.checkpoint("new")


@pytest.mark.slow
def test_peers_go_back_one_by_one_and_a_killed_one_does_not_again(tmp_path):
    flags = ["--data-dir", tmp_path / "host-{index}"]
    with PeerCluster({"t": {}}, tmp_path, shards=2, flags=flags) as cluster:
        with Admin(cluster.addresses) as admin, Actor(cluster.addresses) as actor:
            fill(actor, "t", range(4))
            admin.checkpoint("first")
            admin.clear("t")
            fill(actor, "t", range(100))
        flags += ["--restore", "first"]
        cluster.restart(0)
        eventually(lambda: "same --restore" in cluster.log(0))
        cluster.restart(1)
        with Actor(cluster.addresses) as actor:
            fill(actor, "t", [4, 5])
        cluster.restart(1)
        assert stored_items(cluster.addresses, "t") == list(range(6))

        cluster.kill(1)  # and a host that has lost its disk joins, empty
        shutil.rmtree(tmp_path / "host-1")
        del flags[2:]
        cluster.start(1)
        with Admin(cluster.addresses) as admin:
            admin.clear("t")
            assert [shard.size for shard in admin.info("t").shards if shard.up] == [0, 0]
        assert "same --restore" not in cluster.log(1).rpartition("Serving")[2]


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_an_earlier_format_is_checkpointed_and_restored(tmp_path, stored):
    def held(admin):
        return {
            (name, shard): [rows.tobytes() for rows in page.steps.columns]
            for name in admin.tables()
            for shard in (0, 1)
            for page in read_pages(admin, name, shard)
        }

    data_dir = shutil.copytree(STORED / stored, tmp_path / "data")
    with running(data_dir, format_1.TABLES) as (_, admin, *_):
        before = held(admin)
        admin.checkpoint("old")
        for name in admin.tables():
            admin.clear(name)
    with running(data_dir, format_1.TABLES, restore="old") as (_, admin, *_):
        assert before and held(admin) == before
