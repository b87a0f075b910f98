"""Episodes, drawn as one-step transitions or whole, from every kind of table."""

import itertools

import numpy as np
import pytest

from replay_client import Actor, Episodes, InvalidInputError, ReplayTimeoutError, Transitions
from tests.support import (
    KINDS,
    PATIENCE,
    assert_frequencies,
    assert_identical,
    draw,
    episode,
    eventually,
    raises_naming,
    write_episode,
    write_two_steps_and_die,
)

every_kind = pytest.mark.parametrize("kind", KINDS)
both_methods = pytest.mark.parametrize("method", ["sample", "batches"])

EPISODES = {
    100: episode(100, 1),
    200: episode(200, 4, terminated=False),
    300: episode(300, 3),
    400: episode(400, 2, terminated=False),
}


def write_all(actor, table):
    """Write EPISODES, half of them step by step and half whole."""
    writer = actor.writer(table)
    write_episode(writer, 100, 1)
    write_episode(writer, 200, 4, ending="truncated")
    actor.insert_episode(table, EPISODES[300])
    actor.insert_episode(table, EPISODES[400])
    actor.flush()


def steps_seeing(obs):
    """The steps of EPISODES that act on these observations."""
    return {
        "obs": obs,
        "action": -obs,
        "reward": (obs / 2).astype(np.float32),
        "next_obs": obs + 1,
        "terminated": np.isin(obs, [100, 302]),
        "truncated": np.isin(obs, [203, 401]),
    }


def padded(rows, length):
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows])


def first_observations(learner, table):
    return set(learner.sample(table, 300, view=Episodes()).data["obs"][:, 0])


@pytest.mark.layouts(1, 3, "peers")
@every_kind
@both_methods
def test_transitions(actor, learner, table, kind, method):
    write_all(actor, table)
    for batch in draw(learner, method, table, 500, 2, view=Transitions(gamma=0.5)):
        assert set(batch.data["obs"]) == {100, 200, 201, 202, 203, 300, 301, 302, 400, 401}
        expected = steps_seeing(batch.data["obs"])
        expected["discount"] = np.where(expected["terminated"], 0, 0.5).astype(np.float32)
        assert_identical(batch.data, expected)


@pytest.mark.layouts(1, 3, "peers")
@every_kind
@both_methods
def test_episodes_are_padded_to_their_batchs_longest(actor, learner, table, kind, method):
    write_all(actor, table)
    for batch in draw(learner, method, table, 3, 20, view=Episodes()):
        drawn = [EPISODES[first] for first in batch.data["obs"][:, 0]]
        lengths = np.array([len(one["action"]) for one in drawn])
        expected = {
            name: padded([one[name] for one in drawn], lengths.max() + (name == "obs"))
            for name in drawn[0]
        }
        expected["mask"] = np.arange(lengths.max()) < lengths[:, None]
        assert batch.data.pop("length").tolist() == lengths.tolist()
        assert_identical(batch.data, expected)


@pytest.mark.layouts(1, 3, "peers")
@every_kind
@both_methods
def test_packed_episodes_lie_end_to_end(actor, learner, table, kind, method):
    write_all(actor, table)
    for batch in draw(learner, method, table, 5, 10, view=Episodes(packed=True)):
        lengths = batch.data.pop("length")
        assert lengths.shape == batch.keys.shape == (5,)
        firsts = batch.data["obs"][np.cumsum(lengths) - lengths]
        obs = np.concatenate([EPISODES[first]["obs"][:-1] for first in firsts])
        assert_identical(batch.data, steps_seeing(obs))


@every_kind
def test_the_default_view(actor, learner, table, kind):
    write_all(actor, table)
    data = learner.sample(table, 200).data
    if kind == "episodic":
        assert data["obs"].shape == (200, 5)
    else:
        assert set(data["discount"]) == {0, np.float32(0.99)}


@every_kind
def test_an_episode_has_its_first_steps_key(actor, learner, table, kind):
    write_all(actor, table)
    steps = learner.sample(table, 500, view=Transitions())
    key_of = dict(zip(steps.data["obs"], steps.keys, strict=True))
    episodes = learner.sample(table, 50, view=Episodes())
    assert list(episodes.keys) == [key_of[first] for first in episodes.data["obs"][:, 0]]


@pytest.mark.table(kind="prioritized")
def test_priorities_do_not_tilt_whole_episodes(actor, learner, table):
    for first, priority in enumerate([0, 1, 1000, 5]):
        write_episode(actor.writer(table), first, 2, priority=priority)
    actor.flush()
    batch = learner.sample(table, 2000, view=Episodes())
    assert_frequencies(batch.data["obs"][:, 0], [1, 1, 1, 1])
    np.testing.assert_allclose(batch.probabilities, 1 / 4)


@pytest.mark.parametrize("kind", ["uniform", "episodic"])
def test_episodes_without_replacement(actor, learner, table, kind):
    write_all(actor, table)
    batch = learner.sample(table, 4, view=Episodes(), replace=False)
    assert sorted(batch.data["obs"][:, 0]) == list(EPISODES)


@every_kind
def test_nested_steps_and_extras_from_reused_buffers(actor, learner, table, kind):
    obs = {"image": np.zeros((64, 64), np.uint8), "joints": (np.zeros(2, np.float16),)}
    action, extras = [np.zeros(3, np.int8)], {"value": np.zeros((), np.float64)}
    writer = actor.writer(table)
    writer.reset(obs)
    for step in range(20):
        obs["image"][:] = obs["joints"][0][:] = step + 1
        action[0][:] = extras["value"][...] = step
        reward = {"red": step, "blue": -step / 4}
        writer.step(action, obs, reward, step == 19, False, {"unstored": object()}, extras=extras)
    obs["image"][:] = obs["joints"][0][:] = action[0][:] = extras["value"][...] = 99
    actor.flush()

    def observations(steps):
        return {
            "image": np.ones((64, 64), np.uint8) * steps[:, None, None].astype(np.uint8),
            "joints": (np.ones(2, np.float16) * steps[:, None].astype(np.float16),),
        }

    for view, size in [(Transitions(), 100), (Episodes(packed=True), 2)]:
        data = learner.sample(table, size, view=view).data
        steps = data["action"][0][:, 0]
        assert_identical(data["action"], [np.repeat(steps[:, None], 3, axis=1).astype(np.int8)])
        assert_identical(data["obs"], observations(steps))
        assert_identical(data["next_obs"], observations(steps + 1))
        assert_identical(data["extras"], {"value": steps.astype(np.float64)})
        assert_identical(data["reward"], {"red": np.float32(steps), "blue": np.float32(-steps / 4)})
        for pair in itertools.combinations([data["obs"], data["next_obs"]], 2):
            assert not np.shares_memory(pair[0]["image"], pair[1]["image"])


@pytest.mark.layouts(1)
def test_a_writers_first_reward_may_be_an_integer(actor, learner, table):
    writer = actor.writer(table)
    writer.reset(0)
    writer.step(0, 1, 0, False, False)
    writer.step(0, 2, 0.5, True, False)
    actor.flush()
    data = learner.sample(table, 1, view=Episodes()).data
    assert_identical(data["reward"], np.array([[0, 0.5]], np.float32))


@every_kind
def test_what_can_be_drawn_of_an_open_episode(actor, learner, table, kind):
    writer = actor.writer(table)
    write_episode(writer, 0, 1)
    write_episode(writer, 10, 2, ending=None)
    actor.flush()
    steps = learner.sample(table, 200, view=Transitions()).data
    assert set(steps["obs"]) == ({0} if kind == "episodic" else {0, 10, 11})
    assert_identical(steps["next_obs"], steps["obs"] + 1)
    assert not steps["truncated"].any()
    assert first_observations(learner, table) == {0}
    writer.step(-12, 13, 6.0, True, False)
    actor.flush()
    assert first_observations(learner, table) == {0, 10}


@every_kind
def test_interleaved_writers_never_mix_their_episodes(actor, learner, table, kind):
    writers = {first: actor.writer(table) for first in (0, 100, 200, 300)}
    for first, writer in writers.items():
        writer.reset(first)
    for step in range(1, 7):
        for first, writer in writers.items():
            writer.step(0, first + step, 0.0, step == 6, False)
        if step % 2 == 0:
            actor.flush()
    obs = learner.sample(table, 200, view=Episodes()).data["obs"]
    assert {tuple(row) for row in obs} == {tuple(range(first, first + 7)) for first in writers}
    assert all(shard.size % 6 == 0 for shard in actor.info(table).shards)


def assert_one_truncated_episode(learner, table):
    data = learner.sample(table, 1, view=Episodes(), timeout=PATIENCE).data
    assert data["obs"].tolist() == [[0, 1, 2]]
    assert data["truncated"].tolist() == [[False, True]]
    assert not data["terminated"].any()


@every_kind
@pytest.mark.parametrize("cut", ["reset", "close"])
@pytest.mark.parametrize("flushed", [False, True])
def test_an_episode_cut_short_is_kept_as_truncated(server, learner, table, kind, cut, flushed):
    with Actor(server.address) as actor:
        writer = actor.writer(table)
        write_episode(writer, 0, 2, ending=None)
        if flushed:
            actor.flush()
        if cut == "reset":
            writer.reset(50)
            actor.flush()
        else:
            actor.close()
        assert learner.info(table).size == 2
        assert_one_truncated_episode(learner, table)


@every_kind
@pytest.mark.layouts(3)
@pytest.mark.slow
def test_a_killed_actors_episode_is_kept_as_truncated(server, learner, table, kind):
    write_two_steps_and_die(server.address, table)
    assert_one_truncated_episode(learner, table)


@every_kind
def test_a_reset_with_no_steps_leaves_no_episode(actor, learner, table, kind):
    writer = actor.writer(table)
    writer.reset(77)
    write_episode(writer, 0, 2)
    writer.reset(88)
    actor.close()
    assert first_observations(learner, table) == {0}
    assert learner.info(table).episodes == 1


@pytest.mark.layouts(1)
@every_kind
@pytest.mark.table(capacity=8)
def test_eviction_takes_steps_or_in_an_episodic_table_whole_episodes(actor, learner, table, kind):
    for first in (0, 10, 20):
        actor.insert_episode(table, episode(first, 3))
    actor.flush()
    kept = {10, 11, 12, 20, 21, 22} | (set() if kind == "episodic" else {1, 2})
    steps = learner.sample(table, 500, view=Transitions()).data
    assert set(steps["obs"]) == kept
    assert_identical(steps["next_obs"], steps["obs"] + 1)
    assert first_observations(learner, table) == {10, 20}
    info = learner.info(table)
    assert (info.size, info.inserted, info.evicted) == (len(kept), 9, 9 - len(kept))


@pytest.mark.layouts(1)
@pytest.mark.table(capacity=4)
def test_an_episode_that_lost_its_start_is_not_drawn_whole(actor, learner, table):
    write_episode(actor.writer(table), 0, 10)
    actor.flush()
    assert set(learner.sample(table, 200).data["next_obs"]) == {7, 8, 9, 10}
    with pytest.raises(ReplayTimeoutError):
        learner.sample(table, 1, view=Episodes(), timeout=0.2)


@pytest.mark.layouts(1)
@pytest.mark.table(kind="episodic", capacity=20)
def test_an_episode_too_long_for_its_shard_is_refused_and_evicts_nothing(actor, learner, table):
    actor.insert_episode(table, episode(0, 3))
    with raises_naming(InvalidInputError, 20, 25):
        actor.insert_episode(table, episode(100, 25))
        actor.flush()
    with raises_naming(InvalidInputError, 20):
        write_episode(actor.writer(table), 200, 25)
        actor.flush()
    actor.insert_episode(table, episode(300, 3))
    actor.flush()
    assert first_observations(learner, table) == {0, 300}


@every_kind
def test_last_is_the_newest_transition(actor, learner, table, kind):
    for first in (0, 10, 20, 30):
        actor.insert_episode(table, episode(first, 2, terminated=False))
        actor.flush()
        expected = {
            "obs": first + 1,
            "action": -first - 1,
            "reward": np.float32((first + 1) / 2),
            "next_obs": first + 2,
            "discount": np.float32(0.99),
            "terminated": False,
            "truncated": True,
        }
        assert_identical(learner.last(table), expected)


def test_steps_arrive_without_a_flush(actor, learner, table):
    writer = actor.writer(table)  # held, since dropping it would send its steps
    write_episode(writer, 0, 3, ending=None)
    eventually(lambda: learner.info(table).size == 3)


def test_lists_of_steps_are_rows_even_in_a_first_episode(table, actor, learner):
    obs = np.arange(44.0).reshape(11, 4)
    actor.insert_episode(table, episode(0, 10) | {"obs": {"x": list(obs)}})
    actor.flush()
    assert (learner.sample(table, 1, view=Episodes()).data["obs"]["x"] == obs).all()


@pytest.mark.parametrize("rows", [list(np.eye(4)), [{"x": np.zeros(4)}] * 4])
def test_a_list_that_could_be_steps_or_fields_is_refused(table, actor, rows):
    with raises_naming(InvalidInputError, "obs", "np.stack", "tuple"):
        actor.insert_episode(table, episode(0, 3) | {"obs": rows})


def test_a_first_batch_with_a_list_of_alike_fields_says_how_it_was_read(table, actor, caplog):
    actor.insert_batch(table, {"rows": list(np.zeros((10, 4))), "pair": (np.ones(4), np.ones(4))})
    [warning] = caplog.messages
    assert warning.startswith("item['rows'] is a list")
