"""The recipes by data and by buffer in docs/recipes.md run as shown, and give what they say."""

import numpy as np
import pytest

from tests.support import ROOT, python_blocks, run_blocks

RECIPES = ROOT / "docs" / "recipes.md"
MULTI_AGENT = "A multi-agent ring"


def run_recipe(heading):
    return run_blocks(python_blocks(RECIPES, heading)[:1])


def test_packed_and_padded_tokens_are_the_same_and_give_the_same_loss():
    names = run_recipe("Token sequences, packed or padded")
    tokens, mask = names["tokens"], names["mask"]
    assert (tokens.dtype, tokens.shape) == (np.int32, (16, names["lengths"].max()))
    np.testing.assert_array_equal(mask, tokens > 0)
    np.testing.assert_array_equal(names["packed"], tokens[mask])
    np.testing.assert_array_equal(names["positions"], mask.nonzero()[1])
    assert names["packed_loss"] == pytest.approx(names["padded_loss"])


def test_a_robot_with_two_cameras():
    names = run_recipe("A robot with two cameras and an instruction")
    data, motions = names["data"], names["motions"]
    assert data.keys() == motions.keys() == {"obs", "action"}
    assert set(names["tasks"]) == {"fold the shirt", "open the drawer"}
    assert names["front"].shape == (32, 128, 128, 3)
    shades = 5 * data["obs"]["joints"][:, 0, None, None, None]
    assert np.abs(names["front"] - shades).max() <= 1
    assert np.abs(data["obs"]["cameras"]["wrist"] - (255 - shades)).max() <= 1
    assert {name: each.shape for name, each in motions["obs"].items()} == {"joints": (32, 17, 7)}


def test_a_deque_of_tuples():
    names = run_recipe("A deque of tuples, uniform or prioritized")
    batch = names["batch"]
    assert isinstance(batch.data, tuple)
    assert [column.shape for column in batch.data] == [(32, 4), (32,), (32,), (32, 4), (32,)]
    # CartPole moves its cart by 0.02 of its speed, which ties each state to its own successor.
    s, _, _, s2, _ = batch.data
    np.testing.assert_allclose(s2[:, 0], s[:, 0] + 0.02 * s[:, 1], atol=1e-6)
    assert np.ptp(batch.probabilities) > 0
    weights = batch.probabilities ** -(0.4 + 199 * 0.0005)
    np.testing.assert_allclose(batch.weights, weights / weights.max(), rtol=1e-6)


def test_a_board_game_ring():
    names = run_recipe("A board-game ring of named arrays")
    positions, example = names["positions"], names["play_move"](0)
    assert len(positions) == 8
    for name, value in example.items():
        assert positions[name].shape == (128, *np.shape(value))
        assert positions[name].dtype == np.asarray(value).dtype
    assert len(set(positions["move"])) == 128
    assert positions["move"].min() >= 100
    np.testing.assert_array_equal(positions["policy"] > 0, positions["legal"])


def test_a_multi_agent_ring():
    names = run_recipe(MULTI_AGENT)
    assert [obs.shape for obs in names["obs"]] == [(64, 8), (64, 10), (64, 10)]
    assert [action.shape for action in names["actions"]] == [(64, 5), (64, 3), (64, 3)]
    assert len(np.unique(names["obs"][0], axis=0)) == 64
    for action, reward in zip(names["actions"], names["rewards"], strict=True):
        np.testing.assert_allclose(action.sum(axis=1), reward, rtol=1e-5)


@pytest.mark.torch
def test_a_multi_agent_ring_as_tensors():
    torch = pytest.importorskip("torch")
    names = run_blocks(python_blocks(RECIPES, MULTI_AGENT))
    for tensor, array in zip(names["obs"], names["batch"].data[0], strict=True):
        assert tensor.dtype == torch.float32
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_a_deque_with_add_get_last_and_size():
    names = run_recipe("A deque with `add`, `get`, `last` and `size`")
    assert names["size"] == 50
    assert names["newest"] == {"step": 79, "reward": 7.9}
    assert len(set(names["some"]["step"]) & set(range(30, 80))) == 20


def test_a_deque_of_arbitrary_elements():
    names = run_recipe("A deque of arbitrary elements")
    assert sorted(names["drawn"], key=repr) == sorted(names["elements"][1:], key=repr)
    assert names["newest"] == names["elements"][-1]


def test_one_ring_for_horizons_and_episodes():
    names = run_recipe("One ring for horizons and for whole episodes")
    obs, mask = names["horizons"]["obs"], names["horizons"]["mask"]
    assert (obs.shape, mask.shape) == ((32, 7, 4), (32, 6))
    assert mask[:, 2].all()
    moved = obs[:, :-1, 0] + 0.02 * obs[:, :-1, 1]
    np.testing.assert_allclose(obs[:, 1:, 0][mask], moved[mask], atol=1e-6)

    episodes = names["episodes"]
    ends = np.flatnonzero(episodes["terminated"] | episodes["truncated"])
    assert len(ends) == 5
    np.testing.assert_array_equal(ends + 1, np.cumsum(episodes["length"]))
    within = np.setdiff1d(np.arange(ends[-1]), ends)
    np.testing.assert_array_equal(episodes["next_obs"][within], episodes["obs"][within + 1])
