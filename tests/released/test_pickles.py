"""What the released code pickled still loads, and works. make_pickles.py shows what that was."""

import dataclasses
import gzip
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import trustme

import replay_client
from replay_client import TLS, Actor, Batch, Episodes, Learner, Sequences, TableInfo, Transitions
from replay_server import Server, Table
from tests.released.make_pickles import BUFFERS, ERRORS, PORT, SEED, TOKEN, add
from tests.support import assert_identical, free_port, free_ports, raises_naming

PICKLES = Path(__file__).parent / "pickles"


def load(name, port=PORT):
    """The port is changed in the bytes, since the one that was saved may be taken."""
    assert len(str(port)) == len(str(PORT))
    saved = (PICKLES / f"{name}.pkl").read_bytes()
    return pickle.loads(saved.replace(b":%d" % PORT, b":%d" % port))


def rows(buffer):
    """The distinct samples, as (obs, action, next_obs, done, reward) and perhaps the discount."""
    fields = [field for field in buffer.sample(1000) if field is not None]
    for field in fields:
        if isinstance(field, dict):
            assert (field["at"] == field["room"]).all()
    columns = [np.asarray(field["at"] if isinstance(field, dict) else field) for field in fields]
    return set(map(tuple, np.hstack(columns).tolist()))


def single_steps(steps):
    return {(at, at, at + 1, at == 3, 2 * at) for step in steps for at in (step, 100 + step)}


def test_a_buffer_has_its_transitions_and_takes_more():
    with load("buffer") as buffer:
        assert (buffer.size(), rows(buffer)) == (5, single_steps(range(2, 7)))
        for step in range(7, 12):
            add(buffer, step)
        assert rows(buffer) == single_steps(range(7, 12))


def test_a_buffer_of_frames_has_every_pixel():
    with pickle.loads(gzip.decompress((PICKLES / "frames.pkl.gz").read_bytes())) as buffer:
        obs, action, next_obs, *_ = buffer.sample(300)
    assert set(action[:, 0]) == {row[1] for row in single_steps(range(2, 7))}
    assert (obs.dtype, obs.shape) == (np.uint8, (300, 48, 48))
    assert (obs == action[..., None]).all()
    assert (next_obs == obs + 1).all()


@pytest.mark.torch
def test_a_dataset_draws_its_view_as_tensors():
    torch = pytest.importorskip("torch")
    with Server([Table("ours")], port=(port := free_port())), load("shared_buffer", port) as buffer:
        add(buffer, 2)
        add(buffer, 3)
        assert buffer.size() == 2
        batches = itertools.islice(load("dataset", port), 50)
        rewards = torch.stack([batch.data["reward"] for batch in batches])
    assert rewards.shape == (50, 3)
    assert set(rewards.flatten().tolist()) == {4 + 6 / 2, 6, 204 + 206 / 2}


@pytest.mark.torch
@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_that_stable_baselines3_saved_is_loaded_and_saved_again(name, tmp_path):
    model = pytest.importorskip("stable_baselines3").DQN("MlpPolicy", "CartPole-v1", buffer_size=1)
    expected = single_steps(range(2, 7))
    if name == "n_steps":
        lasts = {3, 6, 104, 106}  # the steps that end an episode, or that were the newest
        expected = {
            (*row, 0.5) if (at := row[0]) in lasts else (at, at, at + 2, at == 2, 3 * at + 1, 0.25)
            for row in expected
        }
    for path in (PICKLES / f"sb3_{name}.pkl", tmp_path / "again.pkl"):
        model.load_replay_buffer(path)
        with model.replay_buffer as buffer:
            assert rows(buffer) == expected
            assert (buffer.size(), buffer.pos, buffer.full) == (5, 2, True)
            assert buffer.observation_space == BUFFERS[name][0]
            assert_identical(buffer.rewards, 2 * np.float32(buffer.actions[..., 0]))
            assert buffer.actions[buffer.dones > buffer.timeouts].tolist() == [[3]]
            assert 104 in buffer.actions[buffer.timeouts > 0]
            model.save_replay_buffer(tmp_path / "again.pkl")


@pytest.mark.torch
def test_a_model_goes_on_learning_with_the_drop_in():
    gymnasium, sb3 = map(pytest.importorskip, ["gymnasium", "stable_baselines3"])
    from replay_server.integrations.sb3 import ReplayBuffer

    model = sb3.DQN.load(PICKLES / "model.zip", gymnasium.make("CartPole-v1"))
    with model.replay_buffer as buffer:
        model.learn(20, reset_num_timesteps=False)
        assert (type(buffer), buffer.size(), model.num_timesteps) == (ReplayBuffer, 20, 40)
        assert buffer.sample(100).discounts.min() == 0.25


def test_a_shared_buffer_and_a_table_work_on_a_server():
    table = load("table")
    assert table == Table("items", "prioritized", 4, max_bytes="1MB", alpha=1)
    with (
        Server([table, Table("ours")], port=(port := free_port())) as server,
        load("shared_buffer", port) as buffer,
        Learner(server.address) as learner,
    ):
        add(buffer, 3)
        assert rows(buffer) == single_steps([3])
        assert learner.info("ours").size == 2
        assert (learner.info("items").kind, learner.info("items").capacity) == ("prioritized", 4)


def test_clients_keep_their_token_tls_and_seed_and_views_draw(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the saved paths are relative
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path("ca.pem")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    tls, port = load("tls"), free_ports(2)[0]
    assert tls == TLS(ca="ca.pem", cert=Path("cert.pem"), key="key.pem")
    mutual = TLS(ca=tls.ca, cert=tls.cert, key=tls.key, mutual=True)
    steps = np.arange(4, dtype=np.float32)
    episode = {"obs": np.arange(5), "action": steps, "reward": steps, "terminated": steps == 3}
    views = {
        "transitions": Transitions(2, 0.5, 2),
        "sequences": Sequences(2, pad=True, past=1, period=2, extras="first"),
        "episodes": Episodes(packed=True),
    }

    def drawn(actor, learner, views):
        """The seeds fix how the draws are shared between the shards, and what each gives."""
        server = Server([Table("t")], shards=2, port=port, token=TOKEN, tls=mutual, seed=1)
        with server, actor, learner:
            for offset in (0, 10):
                changes = {"obs": episode["obs"] + offset, "truncated": steps < 0}
                actor.insert_episode("t", episode | changes)
            actor.flush()
            return [learner.sample("t", 40, view=view).data for view in views]

    assert {name: load(name) for name in views} == views
    address, options = f"127.0.0.1:{port}", {"token": TOKEN, "tls": tls}
    assert_identical(
        drawn(load("actor", port), load("learner", port), map(load, views)),
        drawn(Actor(address, **options), Learner(address, **options, seed=SEED), views.values()),
    )


def test_views_and_tables_get_the_defaults_of_later_options():
    transitions, sequences = load("transitions"), load("sequences")
    assert (transitions.hindsight, sequences.keys, load("table").mutable) == (None, False, ())
    assert dataclasses.replace(transitions, n_step=1) in {Transitions(1, 0.5, 2)}
    assert dataclasses.replace(sequences, keys=True).past == 1


def test_a_batch_keeps_its_named_tuple():
    batch = pickle.loads(pickle.dumps(load("batch")))
    assert batch.tables is None
    point = batch.data["point"]
    assert (type(batch), type(point).__name__) == (Batch, "Point")
    assert (point.x.tolist(), point.y.tolist()) == ([1.5, 1.5], [2, 2])
    assert (batch.keys.dtype, batch.keys.shape) == (np.int64, (2,))
    assert batch.probabilities.tolist() == batch.weights.tolist() == [1, 1]


@pytest.mark.layouts(1)
@pytest.mark.table(kind="prioritized")
def test_an_anneal_goes_on_from_where_it_was(actor, learner, table):
    anneal = load("anneal")
    assert anneal.value == pytest.approx(0.4)
    actor.insert(table, 1)
    actor.flush()
    learner.sample(table, 1, beta=anneal)
    assert anneal.value == pytest.approx(0.6)


def test_a_tables_counters_can_be_read():
    info = load("info")
    assert (type(info), info.name, info.kind) == (TableInfo, "items", "prioritized")
    assert (info.size, info.capacity, info.sampled, info.waiting) == (1, 4, 2, ())
    assert [(shard.index, shard.up, shard.inserted) for shard in info.shards] == [(0, True, 1)]
    assert "items" in repr(info)  # which reads every field, even one that is added later


def test_errors_are_caught_by_their_classes():
    for name, error in zip(ERRORS, load("errors"), strict=True):
        with raises_naming(getattr(replay_client, f"{name}Error"), f"why {name}"):
            raise error
