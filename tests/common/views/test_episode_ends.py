"""What replay buffers get wrong at the ends of episodes."""

import numpy as np
import pytest

from replay_client import Episodes, InvalidInputError, ReplayTimeoutError, Sequences, Transitions
from tests.support import (
    KINDS,
    PATIENCE,
    assert_frequencies,
    raises_naming,
    write_episode,
    write_two_steps_and_die,
)

pytestmark = pytest.mark.layouts(1)
THREE_STEPS = Transitions(n_step=3, gamma=0.5)


@pytest.fixture
def drawn(actor, learner, table):
    """Flushes, and gives the distinct draws of a view as tuples of these keys' values."""

    def distinct(view, *keys):
        actor.flush()
        data = learner.sample(table, 600, view=view, timeout=PATIENCE).data
        columns = [data[key].tolist() for key in keys]
        columns = [map(tuple, each) if isinstance(each[0], list) else each for each in columns]
        return set(zip(*columns, strict=True)) if len(keys) > 1 else set(columns[0])

    return distinct


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("terminated", [False, True])
def test_a_return_stops_at_its_episodes_end(actor, table, drawn, kind, terminated):
    writer = actor.writer(table)
    writer.reset(1)
    writer.step(0, 2, 1, False, False)
    writer.step(0, 3, 1, terminated, not terminated)
    writer.reset(11)
    writer.step(0, 12, 100, True, False)
    assert drawn(THREE_STEPS, "obs", "reward", "discount", "next_obs") == {
        (1, 1.5, 0 if terminated else 0.25, 3),
        (2, 1, 0 if terminated else 0.5, 3),
        (11, 100, 0, 12),
    }


@pytest.mark.parametrize("ends", [False, True])
def test_a_return_waits_for_its_steps_or_the_end(actor, learner, table, drawn, ends):
    writer = actor.writer(table)
    write_episode(writer, 1, 2, ending=None)
    actor.flush()
    with raises_naming(ReplayTimeoutError, 2, "none"):
        learner.sample(table, 1, view=THREE_STEPS, timeout=0.5)
    if ends:
        writer.reset(100)
    else:
        writer.step(0, 4, 0, False, False)
    assert drawn(THREE_STEPS, "obs", "next_obs") == ({(1, 3), (2, 3)} if ends else {(1, 4)})


def test_a_truncated_step_leads_to_its_own_last_observation(actor, table, drawn):
    writer = actor.writer(table)
    write_episode(writer, 1, 1, ending="truncated")
    writer.reset(100)
    assert drawn(Transitions(gamma=0.5), "obs", "next_obs", "discount") == {(1, 2, 0.5)}


def test_a_stack_repeats_its_own_episodes_first_frame(actor, table, drawn):
    writer = actor.writer(table)
    write_episode(writer, 1, 1, ending="truncated")
    write_episode(writer, 11, 1, ending=None)
    assert drawn(Transitions(frame_stack=4), "obs", "next_obs") == {
        ((1, 1, 1, 1), (1, 1, 1, 2)),
        ((11, 11, 11, 11), (11, 11, 11, 12)),
    }


@pytest.mark.table(capacity=5)
def test_no_sequence_crosses_the_rings_seam(actor, table, drawn):
    write_episode(actor.writer(table), 0, 7)
    assert drawn(Sequences(3, pad=False), "obs") == {(2, 3, 4, 5), (3, 4, 5, 6), (4, 5, 6, 7)}


@pytest.mark.table(kind="prioritized")
def test_short_episodes_give_sequences_only_when_padded(actor, table, drawn):
    writer = actor.writer(table)
    for first, steps in [(10, 2), (20, 1), (30, 3), (40, 3)]:
        write_episode(writer, first, steps)
    whole = {(30, 31, 32, 33), (40, 41, 42, 43)}
    assert drawn(Sequences(3, pad=False), "obs") == whole
    padded = drawn(Sequences(3, pad=True), "obs")
    assert len(padded) == 9
    assert padded > whole | {(10, 11, 12, 0), (11, 12, 0, 0), (20, 21, 0, 0)}


@pytest.mark.parametrize("kind", KINDS)
def test_an_episodes_last_step_is_as_likely_as_its_first(actor, learner, table, kind):
    write_episode(actor.writer(table), 0, 2)
    actor.flush()
    assert_frequencies(learner.sample(table, 10_000, view=Transitions()).data["obs"], [1, 1])


def test_a_same_step_ending_needs_its_final_obs(actor, table, drawn):
    writer = actor.writer(table, num_envs=2, autoreset="same_step")
    writer.reset([1, 11])
    step = [0, 0], [2, 100], [0, 0], [False, True], [False, False]
    for info in [None, {}, {"final_obs": np.array([None, None])}]:
        with raises_naming(InvalidInputError, "final_obs", "environment 1"):
            writer.step(*step, info)
    writer.step(*step, final_obs=[None, 12])
    assert drawn(Transitions(), "obs", "next_obs") == {(1, 2), (11, 12)}


def test_alternating_environments_never_share_a_sequence(actor, table, drawn):
    writers = {0: actor.writer(table), 100: actor.writer(table)}
    for first, writer in writers.items():
        writer.reset(first)
    for step in range(6):
        for first, writer in writers.items():
            writer.step(0, first + step + 1, 0, False, False)
    starts = [0, 1, 2, 100, 101, 102]
    assert drawn(Sequences(4, pad=False), "obs") == {tuple(range(n, n + 5)) for n in starts}


@pytest.mark.table(capacity=10)
def test_an_episode_may_never_end(actor, learner, table, drawn):
    writer = actor.writer(table)
    writer.reset(0)
    for last in range(1, 1001):
        writer.step(0, last, 0, False, False)
        if last in (13, 17, 500, 1000):
            stacks = drawn(Transitions(n_step=2, frame_stack=3), "obs")
            assert stacks == {(n - 2, n - 1, n) for n in range(last - 8, last - 1)}
    info = learner.info(table)
    assert (info.size, info.episodes, info.evicted) == (10, 1, 990)


@pytest.mark.layouts(1, 3)
@pytest.mark.table(capacity=12)
@pytest.mark.parametrize("kind", KINDS)
def test_episodes_may_have_one_step(actor, table, drawn, kind):
    writer = actor.writer(table)
    for first in range(0, 600, 10):
        write_episode(writer, first, 1)
    kept = range(480, 600, 10)
    assert drawn(Episodes(), "obs") == {(n, n + 1) for n in kept}
    assert drawn(Sequences(2, pad=True, past=1), "obs") == {(0, n, n + 1, 0) for n in kept}
    stacks = drawn(Transitions(n_step=2, frame_stack=2), "next_obs", "discount")
    assert stacks == {((n, n + 1), 0) for n in kept}


def test_the_tail_of_a_killed_actors_episode_becomes_drawable(server, table, drawn):
    write_two_steps_and_die(server.address, table)
    assert drawn(THREE_STEPS, "reward", "next_obs", "discount", "terminated", "truncated") == {
        (1.5, 2, 0.25, False, True),
        (1, 2, 0.5, False, True),
    }
