"""Writes the transitions that a drop-in buffer is given as episodes, each observation once."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_client import InvalidInputError, Writer
from replay_common.arrays import Array, as_rows
from replay_common.nests import Nest, unflatten

_SAME_STEP_KEYS = ("final_obs", "final_observation", "terminal_observation")
_TIMEOUT = "TimeLimit.truncated"
_LEAVE_OUT = (
    "Gymnasium's vector environments by default spend the step after an ending on a reset, which "
    "is no real step. To leave these out, make the buffer with autoreset='next_step' and give add "
    "the truncations"
)
_RESET_SEEN = (
    "an episode ended, and the next transition starts from its last observation with no reward. "
    f"{_LEAVE_OUT}"
)
_RESETS_UNSEEN = (
    f"the buffer can't tell whether it is storing resets. {_LEAVE_OUT}. If your environments "
    "reset in the step that ends an episode, or when you call reset, say autoreset='same_step'"
)


class Added(NamedTuple):
    """One `add`, checked. Every array has a row for each environment."""

    obs: list[Array]
    next_obs: list[Array]
    action: Array
    reward: Array
    terminated: Array
    truncated: Array
    extras: dict[str, Array] | None


class Recorder:
    """An episode goes on only while `obs` has the very bits of the `next_obs` before it.

    So whatever is added, in whatever order, each transition comes back with its own two
    observations, and a reset that nobody reported still ends its episode.
    """

    def __init__(self, writer: Writer, nest: Nest, n_envs: int, autoreset: str | None) -> None:
        self._writer, self._nest, self._autoreset = writer, nest, autoreset
        self._seen: list[bytes] = []  # the bytes of the last `next_obs`
        self._nowhere = np.zeros(n_envs, bool)
        self._closed = np.ones(n_envs, bool)  # where the writer needs a reset
        self._awaiting_reset: Array | None = None
        self._resetting: Array | None = None  # where the next add is a reset, and is left out
        self._warned = False

    def write(self, added: Added, infos: Any, has_truncations: bool) -> Array | None:
        """Returns which rows were stored, unless all were."""
        skips_resets = self._autoreset == "next_step"
        if skips_resets and (key := _same_step_key(infos)):
            raise InvalidInputError(
                f"infos has {key!r}, so these environments reset in the step that ends an episode, "
                f"and autoreset='next_step' would leave out real steps: use autoreset='same_step'"
            )
        may_reset_later = isinstance(infos, Mapping) and not _same_step_key(infos)
        # A reset after a time limit that nobody reported looks like any step without reward.
        if may_reset_later and self._autoreset is None and not has_truncations:
            self._warn_once(_RESETS_UNSEEN)

        jumped = self._nowhere  # where `obs` is not the last `next_obs`
        for array, seen in zip(added.obs, self._seen, strict=False):
            if array.tobytes() != seen:
                rows = as_rows(array)
                jumped = jumped | (rows != np.ndarray(rows.shape, np.uint8, seen)).any(axis=1)
        awaiting = self._awaiting_reset
        if awaiting is not None and (awaiting & ~jumped & (added.reward == 0)).any():
            self._warn_once(_RESET_SEEN)
        if np.count_nonzero(starting := jumped | self._closed):
            self._writer.reset(unflatten(self._nest, iter(added.obs)), starting)
            self._closed = starting  # if the step is refused, these need their reset again
        next_obs = unflatten(self._nest, iter(added.next_obs))
        outcome = added.reward, added.terminated, added.truncated
        self._writer.step(added.action, next_obs, *outcome, extras=added.extras)

        self._seen = [array.tobytes() for array in added.next_obs]
        ended = added.terminated | added.truncated
        self._closed = self._nowhere if skips_resets else ended
        self._awaiting_reset = self._closed if may_reset_later and self._closed.any() else None
        left_out, self._resetting = self._resetting, None
        stored = None if left_out is None else ~left_out | starting
        if skips_resets:
            self._resetting = ended if stored is None else ended & stored
        return stored

    def close(self) -> None:
        """Truncates the open episodes."""
        self._writer.close()

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=5)


def _same_step_key(infos: Any) -> str | None:
    """A key that only environments which reset in an episode's last step put in their infos."""
    each = infos if isinstance(infos, list | tuple) else [infos]
    dicts = (info for info in each if isinstance(info, Mapping))
    return next((key for info in dicts for key in _SAME_STEP_KEYS if key in info), None)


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
