"""Made-up environments that drive real writers, and keep the twin's episodes as they go."""

import itertools

import numpy as np

from tests.server.core import twin
from tests.server.core.twin import TERMINATED, TRUNCATED, Episode
from tests.support import map_leaves


class Scenario:
    def __init__(self, width, seed=0):
        self.width, self.rng = width, np.random.default_rng(seed)
        self.episodes = {}  # by base
        self.priorities = {}  # by step id
        self._bases = itertools.count(twin.EPISODE_IDS, twin.EPISODE_IDS)

    def begin(self):
        base = next(self._bases)
        return self.episodes.setdefault(base, Episode(base))

    def step_with(self, step_id):
        number = step_id % twin.EPISODE_IDS
        return self.episodes[step_id - number], number


class Player:
    """`num_envs` environments behind one writer, or with None, a plain one."""

    def __init__(self, scenario, actor, table, num_envs, autoreset, lag, final_form="info"):
        self.scenario, self.autoreset, self.final_form = scenario, autoreset, final_form
        self.writer = actor.writer(table, num_envs=num_envs, autoreset=autoreset, priority_lag=lag)
        self.plain, self.lag = num_envs is None, lag
        self.playing = [None] * (num_envs or 1)
        self.calls = []  # the step ids of each
        self.reset(np.ones(len(self.playing), bool))

    def reset(self, mask):
        for number in np.flatnonzero(mask):
            self._cut(self.playing[number])
            self.playing[number] = self.scenario.begin()
        shown = self._observation(np.where(mask, self._seen(), 99))  # the 99 must be ignored
        self.writer.reset(self._given(shown), None if mask.all() else mask)

    def step(self):
        scenario, count = self.scenario, len(self.playing)
        ids, endings = np.zeros(count, int), np.zeros(count, int)
        for number, episode in enumerate(self.playing):
            if episode.ending:  # under next_step this call is its reset
                self.playing[number] = scenario.begin()
                continue
            ids[number] = episode.base + episode.length
            episode.length += 1
            episode.ending = endings[number] = scenario.rng.choice(4, p=[0.82, 0.1, 0.06, 0.02])
        options = self._restart_at_once(endings) if self.autoreset == "same_step" else {}
        priorities = scenario.rng.uniform(1, 3, count)
        self.calls.append(ids)
        if len(self.calls) > self.lag:
            scenario.priorities.update(zip(self.calls[-1 - self.lag], priorities, strict=True))
        self.writer.step(
            self._given(twin.action(ids)),
            self._given(self._observation(self._seen())),
            self._given(twin.reward(ids)),
            self._given(endings & TERMINATED != 0),
            self._given(endings & TRUNCATED != 0),
            priority=self._given(-priorities),
            extras=self._given(twin.extras(ids, scenario.width)),
            **options,
        )
        if endings.any() and self.autoreset in (None, "disabled"):
            self.reset(endings != 0)

    def close(self):
        self.writer.close()
        for episode in self.playing:
            self._cut(episode)

    def _restart_at_once(self, endings):
        """Returns the arguments that pass the last observations on."""
        last = self._seen()
        for number in np.flatnonzero(endings):
            episode, self.playing[number] = self.playing[number], self.scenario.begin()
            if self.final_form == "none":
                episode.lost_last_obs = bool(episode.ending & TERMINATED)
                episode.length -= not episode.lost_last_obs
        each = [self._observation(n) if end else None for n, end in zip(last, endings, strict=True)]
        return {
            "info": {"info": {"final_obs": np.array(each, object)} if endings.any() else {}},
            "list": {"final_obs": each if not endings.all() else self._observation(last)},
            "dense": {"final_obs": self._observation(np.where(endings, last, 99))},
            "none": {"final_obs": False},
        }[self.final_form]

    def _cut(self, episode):
        if episode:
            episode.ending = episode.ending or TRUNCATED

    def _seen(self):
        return np.array([episode.base + episode.length for episode in self.playing])

    def _observation(self, ids):
        return twin.observation(ids, self.scenario.width)

    def _given(self, value):
        return map_leaves(lambda rows: rows[0], value) if self.plain else value
