"""The recorded episodes that every contender is fed.

A step's reward is its serial number, so whatever is drawn can be traced back to the tape.
"""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Columns = dict[str, Array]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "replay-server-bench"
GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest")
STEPS_PER_GAME = 5_000


@dataclass(frozen=True)
class Tape:
    """Episodes end to end. Each has one observation more than it has steps."""

    obs: Array  # [steps + episodes, ...]
    action: Array  # [steps, ...]
    lengths: Array  # [episodes]

    def __len__(self) -> int:
        return len(self.action)

    @cached_property
    def reward(self) -> Array:
        return np.arange(len(self), dtype=np.float32)

    @cached_property
    def episode(self) -> Array:
        """Each step's episode."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def starts(self) -> Array:
        """Each episode's first step."""
        return np.cumsum(np.append(0, self.lengths[:-1]))

    @cached_property
    def terminated(self) -> Array:
        return np.isin(np.arange(len(self)), self.starts + self.lengths - 1)

    def episodes(self, steps: int | None = None) -> Iterator[Columns]:
        """Whole episodes, round and round the tape, until they add up to `steps` or more."""
        given = 0
        for number, (start, length) in itertools.cycle(
            enumerate(zip(self.starts, self.lengths, strict=True))
        ):
            if steps is not None and given >= steps:
                return
            given += length
            rows = slice(start, start + length)
            yield {
                "obs": self.obs[start + number : start + number + length + 1],
                "action": self.action[rows],
                "reward": self.reward[rows],
                "terminated": self.terminated[rows],
                "truncated": np.zeros(length, bool),
            }

    def plays(self) -> list[tuple[Array, list[tuple[Array, Any, Array, float, bool]]]]:
        """Each episode as an environment hands it over, so that no timed span pays for slicing.

        That is its first observation, then (obs, action, next_obs, reward, terminated) by step.
        """
        plays = []
        for episode in self.episodes(len(self)):
            obs = list(episode["obs"])
            results = episode["reward"].tolist(), episode["terminated"].tolist()
            steps = zip(obs[:-1], episode["action"], obs[1:], *results, strict=True)
            plays.append((obs[0], list(steps)))
        return plays

    def transitions(self, steps: Array, frame_stack: int = 1) -> Columns:
        """What a right draw of these steps holds."""
        episode = self.episode[steps]
        rows = steps + episode
        if frame_stack > 1:
            first = self.starts[episode] + episode
            window = np.maximum(rows[:, None] + np.arange(1 - frame_stack, 2), first[:, None])
            obs, next_obs = self.obs[window[:, :-1]], self.obs[window[:, 1:]]
        else:
            obs, next_obs = self.obs[rows], self.obs[rows + 1]
        return {"obs": obs, "next_obs": next_obs, **self._outcomes(steps)}

    def sequences(self, steps: Array, length: int) -> Columns:
        """What a right draw of the sequences that start at these steps holds."""
        rows = steps + self.episode[steps]
        obs = self.obs[rows[:, None] + np.arange(length + 1)]
        return {"obs": obs, **self._outcomes(steps[:, None] + np.arange(length))}

    def batches(self, size: int) -> list[Columns]:
        """The tape as batches of transitions."""
        starts = range(0, len(self) - size + 1, size)
        return [self.transitions(np.arange(start, start + size)) for start in starts]

    def _outcomes(self, steps: Array) -> Columns:
        return {name: getattr(self, name)[steps] for name in ("action", "reward", "terminated")}


def vector_tape(episodes: int = 50, length: int = 1_000) -> Tape:
    """Random steps with the shapes of HalfCheetah."""
    rng = np.random.default_rng(0)
    return Tape(
        obs=rng.standard_normal((episodes * (length + 1), 17), np.float32),
        action=rng.standard_normal((episodes * length, 6), np.float32),
        lengths=np.full(episodes, length),
    )


def atari_tape() -> Tape:
    """Random play on four games, recorded once and kept in the cache."""
    path = CACHE / "atari.npz"
    if not path.exists():
        episodes = [episode for game in GAMES for episode in _play(game)]
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(
            partial,
            obs=np.concatenate([frames for frames, _ in episodes]),
            action=np.concatenate([actions for _, actions in episodes]),
            lengths=[len(actions) for _, actions in episodes],
        )
        partial.replace(path)
    with np.load(path) as recording:
        return Tape(**recording)


def _play(game: str) -> Iterator[tuple[list[Array], list[int]]]:
    # Imported here because the peers' environments only read the recording.
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
    env.action_space.seed(0)
    left = STEPS_PER_GAME
    while left:
        frames, actions, over = [env.reset(seed=left)[0]], [], False
        while left and not over:
            actions.append(env.action_space.sample())
            frame, _, terminated, truncated, _ = env.step(actions[-1])
            frames.append(frame)
            over = terminated or truncated
            left -= 1
        yield frames, actions
    env.close()


TAPES = {"vector": vector_tape, "atari": atari_tape}
