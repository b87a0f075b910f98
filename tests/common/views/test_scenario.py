"""Every kind of writer at once, into real shards, against the twin."""

import numpy as np
import pytest

from replay_client import Episodes, Sequences, Transitions
from tests.common.views.scenario import Player, Scenario
from tests.server.core import twin
from tests.support import KINDS, PATIENCE, assert_identical
from tests.support.pace import cases

ALPHA, EPSILON = 0.5, 0.25
WRITERS = [  # num_envs, autoreset, priority_lag, and the form of final_obs
    (None, None, 0),
    (None, None, 3),
    (3, "next_step", 2),
    (1, "next_step", 0),
    (3, "disabled", 1),
    (2, "same_step", 0, "info"),
    (2, "same_step", 4, "list"),
    (2, "same_step", 0, "dense"),
    (3, "same_step", 2, "none"),
]
VIEWS = [
    Transitions(),
    Transitions(n_step=3, gamma=0.75, frame_stack=4),
    Sequences(3, pad=False),
    Sequences(2, pad=False, past=1, period=2, frame_stack=2),
    Sequences(4, pad=True, past=2, period=3, frame_stack=2, extras="first"),
    Episodes(),
    Episodes(packed=True),
]


def drawn_step_ids(view, data):
    if isinstance(view, Transitions):
        return data["action"]
    if isinstance(view, Sequences):
        return data["action"][:, view.past]
    if view.packed:
        return data["action"][np.cumsum(data["length"]) - data["length"]]
    return data["action"][:, 0]


def check_view(learner, table, kind, scenario, view):
    episodes = [each for each in scenario.episodes.values() if each.ending or kind != "episodic"]
    drawable = [e.base + n for e in episodes for n in range(e.length) if twin.can_draw(view, e, n)]
    batch = learner.sample(
        table, len(drawable), view=view, replace=kind == "prioritized", timeout=PATIENCE
    )
    ids = drawn_step_ids(view, batch.data).tolist()
    assert set(ids) <= set(drawable)
    assert kind == "prioritized" or sorted(ids) == drawable
    draws = [scenario.step_with(each) for each in ids]
    assert_identical(batch.data, twin.expected_data(view, draws, scenario.width))

    masses = dict.fromkeys(drawable, 1)
    if kind == "prioritized" and not isinstance(view, Episodes):
        masses = {each: (scenario.priorities.get(each, 3) + EPSILON) ** ALPHA for each in drawable}
    chances = np.array([masses[each] for each in ids]) / sum(masses.values())
    np.testing.assert_allclose(batch.probabilities, chances, rtol=1e-9)


@pytest.mark.table(alpha=ALPHA, epsilon=EPSILON)
@pytest.mark.parametrize(("kind", "width"), cases(KINDS, twin.WIDTHS, quick=twin.EACH_ONCE))
@pytest.mark.slow
def test_all_writers_and_views_agree_with_the_twin(actor, learner, table, layout, kind, width):
    scenario = Scenario(width, seed=layout + width)
    rng = scenario.rng
    # Each shard gets the highest priority first, so a step that awaits its own has a known one.
    for _ in range(layout):
        episode = scenario.begin()
        episode.length, episode.ending = 1, twin.TERMINATED
        ids = np.array([episode.base, episode.base + 1])
        writer = actor.writer(table)
        writer.reset(twin.observation(ids[0], width))
        step = twin.action(ids[0]), twin.observation(ids[1], width), twin.reward(ids[0])
        writer.step(*step, True, False, priority=3, extras=twin.extras(ids[0], width))
    players = [Player(scenario, actor, table, *options) for options in WRITERS]

    for closing in (False, False, True):
        for player in rng.choice(players, 120):
            player.step()
            if rng.random() < 0.05:
                player.reset(np.append(rng.random(len(player.playing) - 1) < 0.5, True))
            if rng.random() < 0.1:
                actor.flush()
        for player in players if closing else ():
            player.close()
        actor.flush()
        for view in VIEWS:
            check_view(learner, table, kind, scenario, view)
    lengths = [each.length for each in scenario.episodes.values() if each.length]
    info = learner.info(table)
    assert (info.size, info.episodes, info.dropped) == (sum(lengths), len(lengths), 0)
