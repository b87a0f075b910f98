"""Weights go from a learner to actors through the shards."""

import concurrent.futures
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from replay_client import (
    Actor,
    InvalidInputError,
    Learner,
    ReplayError,
    ReplayTimeoutError,
    fetched,
    weights,
)
from replay_server import Server, Table
from tests.support import PeerCluster, assert_identical, free_port

TABLES = [Table("t")]


def some_weights(seed):
    rng = np.random.default_rng(seed)
    layers = [(rng.normal(size=(700, 900)).T, np.arange(3, dtype=">i2")), (np.zeros(0), True)]
    return {"layers": layers, "step": np.int32(seed)}


def as_fetched(given):
    layers = [
        tuple(np.array(x, np.asarray(x).dtype.newbyteorder("=")) for x in pair)
        for pair in given["layers"]
    ]
    return {"layers": layers, "step": np.array(given["step"])}


def test_weights_come_back_as_they_went_in(actor, learner):
    version = learner.publish(some_weights(1))
    assert actor.weights()[0] == version
    assert_identical(actor.weights()[1], as_fetched(some_weights(1)))


def test_a_state_dict_may_have_more_fields_than_an_item(actor, learner):
    learner.publish({f"layer.{number}": np.full(2, number) for number in range(3000)})
    assert actor.weights()[1]["layer.2999"].tolist() == [2999, 2999]


def test_a_fetch_waits_for_a_newer_version(actor, learner):
    first = learner.publish(1.0)
    with pytest.raises(ReplayTimeoutError, match=f"above version {first}"):
        actor.weights(newer_than=first, timeout=0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(actor.weights, newer_than=first)
        second = learner.publish(2.0)
        assert waiting.result() == (second, 2.0)
    assert second > first


def test_an_unchanged_version_is_sent_once_and_cannot_be_spoilt(actor, learner, monkeypatch):
    downloads, download = [], weights._download
    monkeypatch.setattr(weights, "_download", lambda shard: downloads.append(1) or download(shard))
    learner.publish(np.ones(3))
    actor.weights()[1][:] = 7
    assert actor.weights()[1].tolist() == [1, 1, 1]
    assert len(downloads) == 1


def test_a_poll_with_nothing_new_downloads_copies_and_awaits_nothing(actor, learner, monkeypatch):
    version = learner.publish(np.ones(3))
    assert actor.weights(newer_than=0, timeout=0)[0] == version
    monkeypatch.delattr(weights, "_download")
    monkeypatch.delattr(fetched.Fetched, "copy")
    monkeypatch.delattr(weights.Cluster, "wait_for_any")
    with pytest.raises(ReplayTimeoutError, match=f"above version {version}"):
        actor.weights(newer_than=version, timeout=0)


@pytest.fixture(params=["copied", "mapped", "no memfd"])
def keeping(request, monkeypatch):
    """Each way in which an actor keeps what it fetched."""
    if request.param != "copied":
        monkeypatch.setattr(fetched, "_LEAST_MAPPED_BYTES", 1)
    if request.param == "no memfd":
        monkeypatch.delattr(os, "memfd_create")


@pytest.mark.layouts(2)
def test_tied_leaves_are_one_array_that_is_new_in_each_call(actor, learner, keeping):
    table = np.random.default_rng(0).random((700, 900), np.float32)
    half = np.ones(3, ml_dtypes.bfloat16)
    given = {"odd": np.int8(1), "in": table, "half": [half, half[:]], "out": (table.view(), table)}
    learner.publish(given)
    first, second = actor.weights()[1], actor.weights()[1]
    assert first["in"] is first["out"][0] is first["out"][1]
    assert first["half"][0] is first["half"][1]
    assert first["in"].flags.aligned
    first["in"][:] = first["half"][0][:] = 7
    third = actor.weights()[1]
    learner.publish({"in": np.zeros_like(table)})
    assert not actor.weights()[1]["in"].any()
    for each in (second, third):
        assert_identical(each, given | {"odd": np.array(1, np.int8)})
    assert (first["in"] == 7).all()


@pytest.mark.layouts(1)
def test_what_only_overlaps_or_is_equal_is_not_tied(actor, learner, keeping):
    square, empty, scalar = np.arange(9, dtype=np.int32).reshape(3, 3), np.zeros(0), np.int8(1)
    views = [square.T, square[:2], square[1:], square.reshape(-1), square.view(np.float32)]
    given = [square, *views, square.view(">i4"), square.copy(), empty, empty]
    given += [scalar, scalar, 1, 1, True, True, 0.5, 0.5]
    learner.publish(given)
    got = actor.weights()[1]
    assert len(set(map(id, got))) == len(given)
    assert [each.tolist() for each in got] == [np.asarray(each).tolist() for each in given]


@pytest.mark.layouts(1)
def test_a_mapped_version_is_freed_with_its_last_large_array(actor, learner, monkeypatch):
    def files():
        links = list(Path("/proc/self/fd").iterdir())
        return sum("memfd:weights" in os.path.realpath(link) for link in links)

    monkeypatch.setattr(fetched, "_LEAST_MAPPED_BYTES", 1_000_000)
    learner.publish({"large": np.ones(200_000), "step": 5})
    got = actor.weights()[1]
    learner.publish(1.0)
    actor.weights()
    held = files()
    del got["large"]
    assert files() == held - 1
    assert got == {"step": 5}


def test_ties_survive_a_restart(tmp_path):
    tied = np.random.default_rng(0).random(300_000)
    with Server(TABLES, data_dir=tmp_path) as server, Learner(server.address) as learner:
        learner.publish([tied, np.arange(3), tied])
    assert (tmp_path / "shard-0" / "weights").stat().st_size < 1.01 * tied.nbytes
    with Server(TABLES, data_dir=tmp_path) as server, Actor(server.address) as actor:
        got = actor.weights()[1]
    assert_identical(got, [tied, np.arange(3), tied])
    assert got[0] is got[2]


def test_bad_weights_are_refused_and_change_nothing(actor, learner):
    version = learner.publish(1.0)
    with pytest.raises(InvalidInputError, match=r"weights\['name'\]"):
        learner.publish({"w": np.ones(2), "name": "policy"})
    assert actor.weights() == (version, 1.0)


@pytest.mark.slow
@pytest.mark.layouts(1)
def test_500_megabytes_go_through(actor, learner):
    given = np.arange(125_000_000, dtype=np.int32)
    learner.publish({"all": given})
    assert np.array_equal(actor.weights()[1]["all"], given)


def test_versions_rise_although_a_restart_forgets_the_weights():
    port = free_port()
    with Server(TABLES, port=port) as server, Learner(server.address) as learner:
        first = learner.publish(1.0)
    with Server(TABLES, port=port) as server, Learner(server.address) as learner:
        with Actor(server.address) as actor, pytest.raises(ReplayTimeoutError, match="no weights"):
            actor.weights(timeout=0.1)
        assert learner.publish(2.0) > first


def test_weights_survive_the_loss_of_any_shard(tmp_path):
    with PeerCluster({"t": {}}, tmp_path, shards=2) as cluster, Learner(cluster.address) as learner:
        for lost in (0, 1):
            version = learner.publish(float(lost))
            cluster.kill(lost)
            with Actor(cluster.addresses) as actor:
                assert actor.weights() == (version, lost)
                newer = learner.publish(5.0)
                assert actor.weights(newer_than=version) == (newer, 5.0)
            cluster.start(lost)
            while not learner.info("t").shards[lost].up:
                pass


def test_weights_survive_a_restart_and_damage_is_named(tmp_path):
    with Server(TABLES, data_dir=tmp_path) as server, Learner(server.address) as learner:
        version = learner.publish(some_weights(2))
    with Server(TABLES, data_dir=tmp_path) as server, Actor(server.address) as actor:
        assert actor.weights()[0] == version
        assert_identical(actor.weights()[1], as_fetched(some_weights(2)))

    file = tmp_path / "shard-0" / "weights"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ReplayError, match=r"shard-0/weights is damaged.*salvage"):
        Server(TABLES, data_dir=tmp_path)
    with Server(TABLES, data_dir=tmp_path, salvage=True) as server, Actor(server.address) as actor:
        assert (tmp_path / "shard-0" / "damaged" / "weights").exists()
        with pytest.raises(ReplayTimeoutError):
            actor.weights(timeout=0)
