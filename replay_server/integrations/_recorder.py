"""Writes the transitions that a drop-in buffer is given as episodes, each observation once."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_client import InvalidInputError, Writer
from replay_client.data.arrays import Array, as_rows
from replay_client.data.schema import Nest, unflatten

_SAME_STEP_KEYS = {"final_obs", "final_observation"}
_TIMEOUT = "TimeLimit.truncated"


class Added(NamedTuple):
    """One `add`, checked. Every array has a row for each environment."""

    obs: list[Array]
    next_obs: list[Array]
    action: Array
    reward: Array
    terminated: Array
    truncated: Array


class Recorder:
    """An episode goes on only while `obs` has the very bits of the `next_obs` before it.

    So whatever is added, in whatever order, each transition comes back with its own two
    observations, and a reset that nobody reported still ends its episode.
    """

    def __init__(self, writer: Writer, nest: Nest, n_envs: int, skips_resets: bool) -> None:
        self._writer, self._nest, self._skips_resets = writer, nest, skips_resets
        self._seen: list[Array] = []  # the bytes of the last `next_obs`
        self._closed = np.ones(n_envs, bool)  # where the writer needs a reset
        self._awaiting_reset: Array | None = None

    def write(self, added: Added, infos: Any) -> None:
        jumped = np.zeros_like(self._closed)
        for array, seen in zip(added.obs, self._seen, strict=False):
            jumped |= (as_rows(array) != seen).any(axis=1)
        if self._awaiting_reset is not None:
            _warn_of_stored_resets(self._awaiting_reset & ~jumped & (added.reward == 0))
        if (starting := jumped | self._closed).any():
            self._writer.reset(unflatten(self._nest, iter(added.obs)), starting)
            self._closed = starting  # they start again if this step is refused
        next_obs = unflatten(self._nest, iter(added.next_obs))
        self._writer.step(added.action, next_obs, added.reward, added.terminated, added.truncated)

        self._seen = [as_rows(array).copy() for array in added.next_obs]
        ended = added.terminated | added.truncated
        self._closed = ended & (not self._skips_resets)
        resets_later = isinstance(infos, Mapping) and not infos.keys() & _SAME_STEP_KEYS
        self._awaiting_reset = self._closed if resets_later and self._closed.any() else None


def _warn_of_stored_resets(suspects: Array) -> None:
    if suspects.any():
        warnings.warn(
            "an episode ended, and the next transition starts from its last observation with no "
            "reward. That is how Gymnasium's vector environments reset by default, and it is no "
            "real step. To leave these out, make the buffer with autoreset='next_step' and give "
            "add the truncations",
            stacklevel=4,
        )


def timeouts(infos: Any, n_envs: int) -> Any:
    """Where `infos` say that a time limit ended the episode, as Stable-Baselines3's do."""
    if infos is None:
        return np.zeros(n_envs, bool)
    if isinstance(infos, Mapping):
        return infos.get(_TIMEOUT, np.zeros(n_envs, bool))
    try:
        return [info.get(_TIMEOUT, False) for info in infos]
    except (AttributeError, TypeError):
        raise InvalidInputError(
            f"infos: expected a dict, or one for each environment; got {infos!r:.200}"
        ) from None
