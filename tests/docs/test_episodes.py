"""The code for episodes in docs/writing.md and docs/recipes.md runs, and gives what they say."""

import numpy as np
import pytest

from replay_client import Actor, Learner, Transitions
from replay_server import Server, Table
from tests.support import PATIENCE, ROOT, python_blocks, run_blocks

WRITING, RECIPES = ROOT / "docs" / "writing.md", ROOT / "docs" / "recipes.md"
pytestmark = pytest.mark.layouts(1)


@pytest.fixture
def run(actor, learner, table):
    def run(heading, page=RECIPES):
        preamble = python_blocks(RECIPES, "By algorithm") if page == RECIPES else []
        blocks = preamble + python_blocks(page, heading)
        return run_blocks(blocks, actor=actor, learner=learner, table=table)

    return run


def assert_carts_moved_on(obs, next_obs):
    """CartPole moves its cart by 0.02 of its speed, which ties a state to its own successor."""
    np.testing.assert_allclose(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1], atol=1e-6)


def test_record(run):
    episodes = run("Recording an environment", WRITING)["episodes"]
    obs, mask = episodes["obs"], episodes["mask"]
    assert_carts_moved_on(obs[:, :-1][mask], obs[:, 1:][mask])
    assert (episodes["terminated"] | episodes["truncated"]).sum(axis=1).tolist() == [1] * 8


def test_a_vector_writer(run, actor, learner, table):
    run("Vector writers and autoreset", WRITING)
    actor.flush()
    size = learner.info(table).size
    data = learner.sample(table, size, view=Transitions(), replace=False, timeout=PATIENCE).data
    assert_carts_moved_on(data["obs"], data["next_obs"])
    assert 300 < size < 400  # the calls that were resets are no steps


def test_dqn(run, learner, table):
    names = run("DQN")
    obs, next_obs = names["data"]["obs"], names["data"]["next_obs"]
    assert (obs.shape, obs.dtype, names["target"].shape) == ((32, 4, 84, 84), np.uint8, (32,))
    np.testing.assert_array_equal(obs[:, 1:], next_obs[:, :-1])
    assert (obs != next_obs).any()
    assert learner.info(table).size == 100


@pytest.mark.table(kind="prioritized", alpha=0.5)
def test_rainbow(run):
    names = run("Rainbow")
    data = names["data"]
    ended = data["terminated"] | data["truncated"]
    np.testing.assert_allclose(data["reward"][~ended], 1 + 0.99 + 0.99**2, rtol=1e-6)
    np.testing.assert_allclose(data["discount"][~ended], 0.99**3, rtol=1e-6)
    np.testing.assert_array_equal(data["discount"] == 0, data["terminated"])
    assert np.ptp(names["batch"].probabilities) > 0
    assert names["beta"].value == 1


def test_sac(run):
    names = run("SAC")
    data = names["data"]
    assert (data["action"].shape, names["target"].shape) == ((256, 1), (256,))
    np.testing.assert_allclose(data["discount"], 0.99)
    _, sin, speed = data["obs"].T
    next_speed = np.clip(speed + 0.05 * (15 * sin + 3 * data["action"][:, 0]), -8, 8)
    np.testing.assert_allclose(data["next_obs"][:, 2], next_speed, atol=1e-4)


@pytest.mark.table(kind="prioritized", alpha=0.9)
def test_r2d2(run, learner, table):
    names = run("R2D2")
    data = names["data"]
    assert (data["obs"].shape, data["extras"]["state"].shape) == ((16, 121, 2), (16, 2))
    steps = learner.sample(table, 20_000, view=Transitions(), timeout=PATIENCE)
    acting_states = dict(zip(steps.keys, steps.data["extras"]["state"], strict=True))
    # Burning in arrives at the state that the actor had at the drawn step.
    expected = [acting_states[key] for key in names["batch"].keys]
    np.testing.assert_allclose(names["state"], expected, atol=1e-6)
    assert np.ptp(steps.probabilities) > 0


def test_her(run):
    data = run("HER")["data"]
    reached = (data["next_obs"]["achieved_goal"] == data["next_obs"]["desired_goal"]).all(axis=1)
    np.testing.assert_array_equal(data["reward"], reached - 1.0)
    assert data["relabelled"].sum() == 204
    assert reached[data["relabelled"]].mean() > 0.1 > reached[~data["relabelled"]].mean()


def test_rlpd():
    blocks = python_blocks(RECIPES, "By algorithm") + python_blocks(RECIPES, "RLPD")
    with (
        Server([Table("online"), Table("offline")]) as server,
        Actor(server.address) as actor,
        Learner(server.address) as learner,
    ):
        names = run_blocks(blocks, actor=actor, learner=learner, table="online", demos="offline")
    offline = names["batch"].tables == "offline"
    assert offline.reshape(20, 256).sum(axis=1).tolist() == [128] * 20
    np.testing.assert_allclose(names["batch"].probabilities, np.where(offline, 1 / 400, 1 / 800))
    assert names["target"].shape == (256,)


def test_action_chunks(run):
    names = run("Action chunks")
    history, chunk, mask = names["history"], names["chunk"], names["data"]["mask"]["action"]
    assert (history.shape, chunk.shape) == ((64, 2, 3), (64, 16, 1))
    assert 0 < mask.mean() < 1
    np.testing.assert_array_equal(np.diff(chunk[..., 0]) == 0, ~mask[:, 1:])


@pytest.mark.table(mutable=["extras.latent"])
def test_dreamer(run, learner, table):
    names = run("DreamerV3")
    data, goes_on = names["data"], ~names["data"]["is_first"][:, 1:]
    assert_carts_moved_on(data["obs"][:, :-1][goes_on], data["obs"][:, 1:][goes_on])
    np.testing.assert_array_equal(names["rewards"], goes_on)
    assert not names["continues"].all()
    written = dict(zip(data["keys"][:, 1:].flat, names["latents"].reshape(-1, 4), strict=True))
    steps = learner.sample(table, learner.info(table).size, replace=False)
    expected = [written.get(key, np.zeros(4)) for key in steps.keys]
    np.testing.assert_array_equal(steps.data["extras"]["latent"], expected)


@pytest.mark.table(mutable=["extras"])
def test_muzero(run, learner, table):
    names = run("MuZero's reanalysis")
    steps = learner.sample(table, learner.info(table).size, replace=False)
    weights = np.where(np.isin(steps.keys, names["old"]["keys"]), 10, 1)
    assert set(weights) == {1, 10}
    for name, expected in names["search"](steps.data["obs"], weights).items():
        np.testing.assert_allclose(steps.data["extras"][name], expected, rtol=1e-5)
    left = names["data"]["mask"]["reward"].sum(axis=1)  # CartPole pays 1 for each step
    ends = left <= 10
    assert ends.any()
    np.testing.assert_allclose(names["values"][ends, 0], (1 - 0.997 ** left[ends]) / 0.003)


def test_maddpg(run):
    names = run("MADDPG")
    data = names["data"]
    assert names["critic_input"].shape == (64, 8 + 10 + 10 + 3 * 5)
    for agent, target in names["targets"].items():
        next_q = data["next_obs"][agent]["obs"].sum(axis=1)
        np.testing.assert_allclose(target, data["reward"][agent] + 0.95 * next_q, atol=1e-5)
    # Two agents see each other in opposite directions only if a row is one moment.
    first, second = (data["obs"][agent]["obs"] for agent in names["agents"][:2])
    np.testing.assert_allclose(first[:, 4:6], -second[:, 6:8], atol=1e-5)
