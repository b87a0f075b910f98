"""What happens to the table, the shards or the path while a transfer runs."""

import tracemalloc

import minari
import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Learner, ReplayError, UnavailableError
from replay_server import Table
from tests.server.tools.datasets.transfers import export, import_
from tests.support import assert_identical, episode, raises_naming
from tests.support.shards import Shards

pytestmark = [pytest.mark.slow, pytest.mark.layouts(1)]

WIDTH = 25_000  # int64s, so that a page has ten steps


def wide(numbers):
    return np.repeat(np.asarray(numbers)[:, None], WIDTH, axis=1)


def wide_episode(first, steps):
    return (data := episode(first, steps)) | {"obs": wide(data["obs"])}


def fill(actor, table, name, steps=30):
    if name.endswith(".npz"):
        actor.insert_batch(table, wide(range(steps)))
    else:
        for first in range(0, steps, 10):
            actor.insert_episode(table, wide_episode(first, 10))
    actor.flush()


@pytest.mark.table(capacity=30)
def test_items_evicted_before_their_turn_are_counted(actor, table, tmp_path):
    def write():
        actor.insert_batch(table, wide(range(100, 114)))
        actor.flush()

    fill(actor, table, "out.npz")
    report = export(actor, table, tmp_path / "out.npz", write)
    assert "Exported 26 items" in report and "4 steps that the table evicted" in report
    assert_identical(np.load(tmp_path / "out.npz")["arr_0"], wide([*range(10), *range(14, 30)]))


@pytest.mark.table(capacity=30)
def test_an_episode_that_loses_its_middle_is_not_joined_over_the_gap(actor, table, tmp_path):
    def write():
        actor.insert_episode(table, wide_episode(100, 14))
        actor.flush()

    actor.insert_episode(table, wide_episode(0, 30))
    actor.flush()
    report = export(actor, table, tmp_path / "out", write)
    assert "2 episodes (26 steps)" in report and "4 steps that the table evicted" in report
    early, late = minari.MinariDataset(tmp_path / "out" / "data")
    assert_identical(
        [early.observations, late.observations], [wide(range(11)), wide(range(14, 31))]
    )
    assert early.truncations[-1] and not early.terminations.any() and late.terminations[-1]


@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_nothing_is_overwritten_even_if_it_appears_meanwhile(actor, table, tmp_path, name):
    fill(actor, table, name)
    path = tmp_path / name
    with raises_naming(ReplayError, path, "exists", "Nothing was exported"):
        export(actor, table, path, lambda: path.write_text("mine"))
    with raises_naming(InvalidInputError, path, "exists"):
        export(actor, table, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"


def interrupt():
    raise KeyboardInterrupt


def test_an_interruption_leaves_no_file_and_says_what_was_imported(actor, table, target, tmp_path):
    fill(actor, table, "out")
    with raises_naming(ReplayError, "interrupted", "Nothing was exported"):
        export(actor, table, tmp_path / "out", interrupt)
    assert not list(tmp_path.iterdir())
    export(actor, table, tmp_path / "out")
    with raises_naming(ReplayError, "interrupted", "The first episode (10 steps)"):
        target.take(tmp_path / "out", meanwhile=interrupt)
    assert target.size == 10


@pytest.mark.table(samples_per_insert=1, min_size=10, tolerance=30)
def test_an_import_held_by_a_ratio_says_so_and_counts_what_was_stored(
    server, table, tmp_path, monkeypatch, capsys
):
    def flush(timeout=None):
        if timeout is None:  # the import's own, which would wait for ever
            interrupt()
        Actor.flush(actor, 1)

    np.savez(path := tmp_path / "items.npz", np.arange(100))
    with Actor(server.address) as actor, Learner(server.address) as learner:
        monkeypatch.setattr(actor, "flush", flush)
        with pytest.raises(ReplayError) as caught:
            import_(actor, table, path)
        stored = learner.info(table).inserted
        while learner.info(table).inserted < 100:  # so that the actor can close
            learner.sample(table, 10)
    assert 0 < stored < 100
    assert f"interrupted\nThe table has stored {stored} items" in str(caught.value)
    assert "samples_per_insert=1, so the import will wait for learners" in capsys.readouterr().out


def test_a_lost_shard_fails_a_transfer_rather_than_shortening_it(tmp_path):
    with Shards([Table("t", capacity=1000)], 2) as shards:
        with Actor(shards.addresses) as actor:
            fill(actor, "t", "out", steps=60)
            export(actor, "t", tmp_path / "whole")
            with raises_naming(UnavailableError, "shard 1", "restarted", "Nothing was exported"):
                export(actor, "t", tmp_path / "out", lambda: shards.restart(1))
        with Actor(shards.addresses) as actor:
            fill(actor, "t", "out", steps=60)
        with (
            raises_naming(UnavailableError, "shard 1", "Nothing was exported"),
            Actor(shards.addresses, connect_timeout=3) as actor,
        ):
            export(actor, "t", tmp_path / "out", lambda: shards.kill(1))
        with (
            raises_naming(UnavailableError, "At most the first"),
            Actor(shards.addresses, connect_timeout=3) as actor,
        ):
            import_(actor, "t", tmp_path / "whole", lambda: shards.kill(0))
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]


@pytest.mark.parametrize("name", ["out.npz", "out"])
def test_memory_is_far_below_the_tables_size(actor, table, target, tmp_path, name):
    steps = 1000
    fill(actor, table, name, steps)
    tracemalloc.start()
    try:
        export(actor, table, tmp_path / name)
        target.take(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert target.size == steps
    assert peak < steps * WIDTH * 8 / 3
