"""Weights go from a learner to actors through the shards."""

import concurrent.futures

import numpy as np
import pytest

from replay_client import (
    Actor,
    InvalidInputError,
    Learner,
    ReplayError,
    ReplayTimeoutError,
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
