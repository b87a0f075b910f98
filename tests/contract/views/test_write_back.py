"""`Table(mutable=...)` and `learner.update`."""

import collections

import ml_dtypes
import numpy as np
import pytest

from replay_client import (
    Episodes,
    InvalidInputError,
    Learner,
    Offsets,
    Ragged,
    Sequences,
    Streams,
    Transitions,
)
from replay_client.session.cluster import Cluster
from replay_common.chunks import MIN_ROW_BYTES
from replay_server import Table
from tests.contract.views.plain import hindsight, insert, with_goals
from tests.support import KINDS, assert_identical, episode, raises_naming

pytestmark = pytest.mark.layouts(1)

State = collections.namedtuple("State", "h c")


def latents(numbers):
    """Zeros for 0. The frame is large enough to be compressed, if it were not mutable."""
    numbers = np.asarray(numbers)
    frame = numbers.astype(np.uint8)[..., None].repeat(MIN_ROW_BYTES, axis=-1)
    return {"a.b": (numbers.astype(ml_dtypes.bfloat16), [numbers % 2 == 1]), "frame": frame}


def with_latents(first, steps):
    numbers = np.arange(first, first + steps)
    return episode(first, steps) | {"extras": {"latent": latents(numbers), "fixed": numbers}}


@pytest.mark.layouts(1, 3)
@pytest.mark.table(mutable=["extras.latent", "reward"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_view_has_what_was_written_back(actor, learner, table, kind):
    insert(actor, table, with_latents(1, 3), with_latents(11, 1), with_latents(21, 5))
    data = learner.sample(table, 200, view=Streams(4)).data
    assert_identical(data["extras"]["latent"], latents(data["obs"] * ~data["is_last"]))
    learner.update(table, data["keys"], {"extras": {"latent": latents(data["obs"] + 100)}})
    data = learner.sample(table, 200, view=Sequences(3, past=1, pad=True, keys=True)).data
    assert_identical(data["keys"] == -1, ~data["mask"])
    learner.update(table, data["keys"], {"reward": data["obs"][:, :-1] * 3})

    offsets = Offsets({"extras": [-1, 1], "reward": [-1, 1]})
    for view in (Transitions(), Sequences(2, pad=True), Episodes(), Streams(3), offsets):
        data = learner.sample(table, 30, view=view).data
        numbers = data["extras"]["fixed"]
        assert_identical(data["extras"]["latent"], latents((numbers + 100) * (numbers > 0)))
        rewarded = (data["obs"] - 1) * ~data["is_first"] if "is_first" in data else numbers
        assert_identical(data["reward"], np.float32(3 * rewarded))
    data = learner.sample(table, 200, view=Transitions(2, 0.5)).data
    assert set(data["reward"][data["obs"] == 21]) == {63 + 66 / 2}
    assert learner.last(table)["reward"] in (9, 33, 75)
    assert learner.info(table).stale_updates == 0


@pytest.mark.table(mutable=["obs.achieved_goal"])
def test_an_observation_changes_wherever_it_is_seen_but_an_episodes_last_cannot(
    actor, learner, table
):
    insert(actor, table, with_goals(0, 3))
    data = learner.sample(table, 1, view=Streams(8)).data
    learner.update(
        table, data["keys"], {"obs": {"achieved_goal": data["obs"]["achieved_goal"] + 10}}
    )
    data = learner.sample(table, 1, view=Episodes()).data
    assert data["obs"]["achieved_goal"].tolist() == [[10, 11, 12, 3]]
    data = learner.sample(table, 200, view=hindsight(ratio=1)).data
    assert set(data["next_obs"]["achieved_goal"]) == set(data["obs"]["desired_goal"]) == {11, 12, 3}


@pytest.mark.layouts(1, 3)
@pytest.mark.table(mutable=[""], capacity=6)
def test_an_evicted_step_changes_nothing_in_its_slot_and_is_counted(actor, learner, table):
    actor.insert_batch(table, np.arange(6))
    actor.flush()
    old = learner.sample(table, 6, replace=False).keys
    actor.insert_batch(table, np.arange(6, 12))
    actor.flush()
    learner.update(table, [*old, -1, -1], np.full(8, 99))
    assert sorted(learner.sample(table, 6, replace=False).data) == list(range(6, 12))
    assert learner.info(table).stale_updates == 6


@pytest.mark.layouts(1, 3)
@pytest.mark.table(kind="prioritized", mutable=["x", "y"], alpha=1, epsilon=0)
def test_updates_are_copied_at_the_call_and_the_last_wins(server, actor, learner, table):
    actor.insert_batch(table, {"n": np.arange(3), "x": np.zeros(3), "y": np.zeros(3)})
    actor.flush()
    batch = learner.sample(table, 100)
    keys = batch.keys[np.unique(batch.data["n"], return_index=True)[1]]
    learner.update(table, keys, {"x": np.ones(3), "y": np.ones(3)})
    learner.update(table, keys[[1, 2, 1]], {"x": np.array([7, 8, 2])})
    learner.update_priorities(table, keys, [1, 1, 2])
    learner.update(table, keys[2], {"x": 5})
    learner.update(table, given := keys[2:].copy(), {"x": (values := np.array([3.0]))})
    given[:], values[:] = keys[0], 9
    learner.update(table, [], {"y": []})
    learner.flush()
    with Learner(server.address) as other:
        batch = other.sample(table, 100)
    n = batch.data["n"]
    assert_identical(batch.data, {"n": n, "x": n + 1.0, "y": np.ones(100)})
    np.testing.assert_allclose(batch.probabilities, np.array([0.25, 0.25, 0.5])[n])


@pytest.mark.layouts(3)
@pytest.mark.table(mutable=["x"])
def test_an_update_larger_than_a_request(actor, learner, table):
    actor.insert_batch(table, {"n": np.arange(40), "x": np.zeros((40, 1 << 18), np.uint8)})
    actor.flush()
    batch = learner.sample(table, 40, replace=False, fields=["n"])
    learner.update(table, batch.keys, {"x": np.uint8(batch.data["n"])[:, None].repeat(1 << 18, 1)})
    data = learner.sample(table, 40, replace=False).data
    assert (data["x"] == data["n"][:, None]).all()


@pytest.mark.table(mutable=["state.c", "pair.1"])
def test_a_tuple_has_none_for_what_is_not_written_as_fields_gives_it(actor, learner, table):
    actor.insert(table, {"state": State(1, 2), "pair": [3, 4]})
    actor.flush()
    batch = learner.sample(table, 1, fields=["state.c", "pair.1"])
    batch.data["state"].c[:], batch.data["pair"][1][:] = -2, -4
    learner.update(table, batch.keys, batch.data)
    data = learner.sample(table, 1).data
    assert (*data["state"], *data["pair"]) == (1, -2, 3, -4)


@pytest.mark.table(mutable=["x"])
def test_a_learner_that_has_not_drawn_asks_for_the_schema_once(
    server, actor, learner, table, monkeypatch
):
    """As when a DataLoader's workers draw for it."""
    actor.insert(table, {"x": 0})
    actor.flush()
    keys, calls, ask = learner.sample(table, 1).keys, [], Cluster.ask
    with Learner(server.address) as other:
        other.update(table, keys, {"x": [0]})
        other.flush()
        other.update(table, keys, {"x": [0]})
        monkeypatch.setattr(Cluster, "ask", lambda *args: calls.append(args[1]) or ask(*args))
        other.update(table, keys, {"x": [5]})
    assert calls == []
    assert learner.sample(table, 1).data == {"x": 5}


@pytest.mark.torch
@pytest.mark.table(mutable=["x"])
def test_tensors_are_written_back(actor, learner, table):
    torch = pytest.importorskip("torch")
    actor.insert(table, {"x": torch.ones(2, dtype=torch.bfloat16)})
    actor.flush()
    batch = learner.sample(table, 1).to_torch()
    doubled = batch.data["x"].requires_grad_() * 2
    learner.update(table, torch.from_numpy(batch.keys), {"x": doubled})
    assert learner.sample(table, 1).to_torch().data["x"].tolist() == [[2, 2]]


@pytest.mark.table(mutable=["extras.latent", "reward"])
def test_bad_updates_are_refused_whole(actor, learner, table):
    with raises_naming(InvalidInputError, table, "no insert"):
        learner.update(table, [0], {"reward": [1]})
    insert(actor, table, with_latents(1, 2))
    before = learner.sample(table, 1, view=Episodes()).data
    keys, good = learner.sample(table, 2, replace=False).keys, {"reward": np.full(2, 9)}

    def latent(value):
        return good | {"extras": {"latent": value}}

    for given, data, facts in [
        (keys, good | {"action": np.zeros(2, int)}, ["action", "mutable"]),
        (keys, good | {"extras": {"fixed": np.zeros(2, int)}}, ["extras.fixed", "mutable"]),
        (keys, good | {"next_obs": np.zeros(2)}, ["next_obs", "not in the table"]),
        (keys, latent({"frames": 0}), ["frames", "frame"]),
        (keys, latent({"frame": np.zeros((2, 3), np.uint8)}), ["frame", MIN_ROW_BYTES]),
        (keys, latent({"frame": np.full((2, MIN_ROW_BYTES), 300)}), ["frame", 300]),
        (keys, latent({"frame": None}), ["frame", "NoneType"]),
        (keys, latent({"a.b": (None,)}), ["a.b", "tuple of 2"]),
        (keys, latent(np.zeros(2)), ["latent", "dict"]),
        (keys, {"reward": 1.0}, ["reward", "(2,)"]),
        (keys, {"reward": ["a", "b"]}, ["reward"]),
        (keys[None], good, ["reward", "(1, 2)"]),
        (keys, {"extras": {}}, ["none of the mutable fields", "extras.latent"]),
        (keys, np.zeros(2), ["dict", "reward"]),
        (keys.astype(np.int32), good, ["int64", "int32"]),
        (keys.astype(float), good, ["int64", "float64"]),
        (None, good, ["keys"]),
    ]:
        with raises_naming(InvalidInputError, *facts):
            learner.update(table, given, data)
    assert_identical(learner.sample(table, 1, view=Episodes()).data, before)


@pytest.mark.table(mutable=["state"])
def test_a_mutable_path_must_name_fields_of_a_fixed_size(actor, learner, table):
    for item, facts in [
        ({"states": 1}, ["names no field", "states"]),
        ({"state": "text"}, ["fixed size"]),
        ({"state": {"h": 1, "tokens": Ragged([[1]])}}, ["tokens", "fixed size"]),
    ]:
        with raises_naming(InvalidInputError, table, "mutable", *facts):
            actor.insert(table, item)
    actor.insert(table, {"state": 1})
    assert learner.sample(table, 1).data == {"state": 1}


@pytest.mark.table(mutable=["cam"], jpeg=["cam"])
def test_a_jpeg_cannot_be_mutable(actor, table):
    with raises_naming(InvalidInputError, "JPEG", "fixed size"):
        actor.insert(table, {"cam": np.zeros((8, 8), np.uint8)})


@pytest.mark.parametrize("options", [{"mutable": "x"}, {"mutable": [1]}, {"kind": "queue"}])
def test_bad_settings(options):
    with raises_naming(InvalidInputError, "mutable"):
        Table("t", **{"mutable": ["x"]} | options)
