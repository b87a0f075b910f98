"""Finding steps in long, interleaved episodes: rightly, and with work that has a bound."""

import numpy as np
import pytest

from replay_client import Sequences, Streams
from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.steps import RUN, Steps
from replay_common.views.goals import Goals
from replay_server.core.select import indexes
from replay_server.core.store import episodes, links
from tests.server.core.columns import insert_steps, table_shard, table_spec
from tests.support import assert_frequencies

BYTE = np.uint8(0)
PARTS = {"obs": {"got": BYTE, "wanted": BYTE}, "action": BYTE, "reward": np.float32(0)}
GOALS = Goals(0.9, 1, "episode", "got", "wanted")


class Players:
    def __init__(self, capacity, width):
        schema = Schema({name: infer(value, name) for name, value in PARTS.items()})
        self.table = table_shard(table_spec("uniform", capacity), schema)
        self._runs = np.zeros(width, RUN)
        self._runs["episode"] = np.arange(width)

    def play(self, lengths, ending=False):
        runs = self._runs
        runs["length"], runs["ending"] = lengths, ending
        count = int(runs["length"].sum())
        obs = [np.zeros((count + len(runs), 1), np.uint8)] * 2
        rest = [np.zeros((count, size), np.uint8) for size in (1, 4)]
        insert_steps(self.table, Steps(count, obs, rest, runs.copy()))
        runs["start"] = (runs["start"] + runs["length"]) * (runs["ending"] == 0)

    def catch_up(self, view):
        while (index := self.table.indexes.get(view.window)) is None:
            pass
        return index


@pytest.fixture
def walked(monkeypatch):
    """How many links each walk has followed, one after another."""
    lengths, walk = [], links.walk
    monkeypatch.setattr(links, "walk", lambda *given: lengths.append(given[2]) or walk(*given))
    return lengths


@pytest.mark.parametrize("link_cost", [-(10**6), 10**6], ids=["by links", "by search"])
@pytest.mark.parametrize(("width", "most"), [(1, 9), (5, 1), (5, 9)], ids=str)
def test_seeking_finds_every_step_from_every_other(monkeypatch, link_cost, width, most):
    monkeypatch.setattr(episodes, "_LINK_COST", link_cost)
    monkeypatch.setattr(episodes, "_SEARCH_SLICE", 50)
    monkeypatch.setattr(links, "_WALK_CELLS", 5000)
    rng, players = np.random.default_rng(0), Players(130, width)
    store, ring = players.table.store, players.table.ring
    for _ in range(80):
        players.play(rng.integers(1, most + 1, width), rng.random(width) < 0.15)
        slots = ring.slots_between(ring.tail, ring.head)
        slots = rng.permutation(slots)
        pairs = np.nonzero(store.episode[slots][:, None] == store.episode[slots])
        sources, targets = (slots[each] for each in pairs)
        found = store.seek(sources, store.step[targets] - store.step[sources])
        np.testing.assert_array_equal(found, targets)
    assert ring.tail > ring.slots


def test_hindsight_follows_few_links_however_long_the_episodes_are(walked):
    rng, players = np.random.default_rng(0), Players(200_000, 2)
    for turn in range(20):
        players.play(rng.integers(1000, 4000, 2), ending=turn == 19)
        assert players.catch_up(GOALS).urn.total == (players.table.size if turn == 19 else 0)
    players.table.draw(players.table.drawable(players.catch_up(GOALS)), GOALS, 256, False)
    assert sum(walked) < 100


@pytest.mark.parametrize("view", [GOALS, Sequences(300, pad=True)], ids=lambda view: view.name)
def test_a_new_index_judges_each_step_once(monkeypatch, walked, view):
    monkeypatch.setattr(indexes, "_SCAN_SLICE", 100)
    players = Players(10_000, 10)
    for turn in range(40):
        players.play(10, ending=turn == 39)
    assert players.catch_up(view).urn.total == 4000
    assert not walked


def test_an_index_that_is_left_behind_keeps_few_notes(monkeypatch):
    monkeypatch.setattr(indexes, "_MOST_NOTES", 4)
    players = Players(3000, 10)
    index = players.catch_up(Streams(5))
    for _ in range(300):
        players.play(2)
        players.table.dismiss(0, 0.0)
    assert sum(map(len, index._starts + index._ends)) <= 5 * 10


@pytest.mark.parametrize("count", [5, 3000], ids=["by trying entries", "from all entries"])
@pytest.mark.parametrize("newest", [0, 700])
def test_streams_go_on_with_every_fit_episode_equally_often(count, newest):
    rng, players = np.random.default_rng(0), Players(900, 8)
    for _ in range(90):
        players.play(rng.integers(1, 3, 8), rng.random(8) < 0.15)
    store, ring = players.table.store, players.table.ring
    oldest = ring.head - newest if newest else ring.tail
    slots, chances = ring.slots_between(oldest, ring.head), np.zeros(ring.rows)
    has_ended = store.entries["ending"][store.episode[slots]] != 0
    chances[slots] = (store.step[slots] == 0) & (has_ended | (store.episode_lengths(slots) >= 6))
    picks = [store.episode_starts(count, 6, rng, oldest) for _ in range(6000 // count)]
    assert_frequencies(np.concatenate(picks), chances)
