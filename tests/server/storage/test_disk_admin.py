"""What an admin does to a disk table."""

import threading

import pytest

from replay_client import Actor, Admin, InvalidInputError, Learner
from replay_server import Server, Table
from tests.server.storage.disk import WIDTH, check_draw, file_bytes, held, segments, write
from tests.support import eventually, raises_naming
from tests.support.shards import Shards, full_disk

TABLE = Table("t", capacity=500, storage="disk")


def test_it_is_created_altered_cleared_and_dropped_live(tmp_path):
    with (
        Shards([Table("other")], 1, tmp_path) as shards,
        Admin(shards.addresses) as admin,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses) as learner,
    ):
        admin.create("t", capacity=300, storage="disk")
        write(actor, 0, 400)
        admin.alter("t", capacity=1000)
        write(actor, 400, 600)
        assert held(admin) == list(range(100, 600))

        admin.alter("t", max_bytes=1_000_000)
        eventually(lambda: file_bytes(tmp_path) <= 1_100_000)
        before = held(admin)
        assert 90 < len(before) < 125
        batch = learner.sample("t", 10, replace=False)
        assert admin.delete("t", batch.keys) == 10
        shards.restart(0)
        assert held(admin) == sorted(set(before) - set(batch.data["number"]))
        with raises_naming(InvalidInputError, "storage", "can't change"):
            admin.alter("t", storage="memory")

        admin.clear("t")
        assert not segments(tmp_path)
        assert file_bytes(tmp_path) < WIDTH
        write(actor, 550, 600)  # the same values as before
        assert check_draw(learner).min() >= 550
        admin.drop("t")
        assert not list(tmp_path.rglob("segment-*"))


@pytest.mark.slow
def test_it_is_not_created_without_a_data_dir():
    with Server([Table("other")]) as server, Admin(server.address) as admin:
        with raises_naming(InvalidInputError, "storage='disk'", "data_dir"):
            admin.create("t", storage="disk")
        assert admin.tables() == ["other"]


@pytest.mark.slow
def test_a_clear_frees_a_full_disk_and_reaches_a_shard_that_was_down(tmp_path):
    with Shards([TABLE], 2, tmp_path) as shards, Admin(shards.addresses) as admin:
        with Actor(shards.addresses) as actor:
            write(actor, 0, 1000)
        shards.kill(1)
        # Room for the catalogue, but not for the journal to grow.
        with full_disk(shards.pid(0), 2000):
            admin.clear("t")
            assert not list(tmp_path.glob("shard-0/*/segment-*"))
            shards.freeze(0)
        shards.kill(0)
        shards.start(0, 1)
        eventually(lambda: not segments(tmp_path))
        with Actor(shards.addresses) as actor:
            write(actor, 1000, 1100)
        shards.restart(0, 1)
        with Learner(shards.addresses) as learner:
            assert held(learner) == list(range(1000, 1100))


@pytest.mark.slow
def test_a_checkpoint_links_the_segments_and_nothing_changes_them(tmp_path):
    def start(**options):
        return Server([TABLE], data_dir=tmp_path, **options)

    def saved():
        return {path: path.read_bytes() for path in tmp_path.glob("checkpoints/one/*/*/segment-*")}

    with start() as server, Actor(server.address) as actor, Admin(server.address) as admin:
        write(actor, 0, 625)
        expected = held(admin)
        admin.checkpoint("one")
        kept = saved()
        assert {path.stat().st_nlink for path in segments(tmp_path)} == {2}
        (writing := threading.Thread(target=write, args=(actor, 625, 2000))).start()
        eventually(lambda: admin.info("t").inserted > 1000)
        admin.checkpoint("busy")
        writing.join()
    with start(restore="one") as server, Actor(server.address) as actor:
        assert held(actor) == expected
        write(actor, 5000, 5700)
    assert kept and saved() == kept
    with start(restore="busy") as server, Learner(server.address) as learner:
        numbers = held(learner)
    assert numbers == list(range(numbers[0], numbers[0] + 500))
    assert numbers[-1] >= 1000


def test_a_table_that_was_created_live_and_cleared_moves_to_memory(tmp_path):
    with Server([], data_dir=tmp_path) as server, Admin(server.address) as admin:
        admin.create("t", capacity=500, storage="disk")
        admin.clear("t")
        with Actor(server.address) as actor:
            write(actor, 0, 50)
        admin.checkpoint("so that the steps are in a block")
    moved = Server([Table("t", storage="memory")], data_dir=tmp_path)
    with moved, Admin(moved.address) as admin:
        assert (held(admin), admin.info("t").capacity) == (list(range(50)), 500)
    assert not segments(tmp_path)
