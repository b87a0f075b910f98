"""Records a Gymnasium environment, plain or vector, as it is played."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, overload

import numpy as np

from replay_client import Actor, InvalidInputError, Ragged, Writer
from replay_client.writing.writer import flags
from replay_common.arrays import Array, as_array, as_rows
from replay_common.extras import needs_extra
from replay_common.field_types import FieldTypes
from replay_common.nests import Branch, Nest, child_path, fields_of, flatten, leaves, unflatten

with needs_extra("gymnasium"):
    from gymnasium import Env, Space, Wrapper, spaces
    from gymnasium.vector import (
        AsyncVectorEnv,
        AutoresetMode,
        SyncVectorEnv,
        VectorEnv,
        VectorWrapper,
    )
    from gymnasium.wrappers import Autoreset

__all__ = ["Record"]

_Step = tuple[Any, Any, Any, Any, dict[str, Any]]
_MODES: dict[AutoresetMode, Literal["next_step", "same_step", "disabled"]] = {
    AutoresetMode.NEXT_STEP: "next_step",
    AutoresetMode.SAME_STEP: "same_step",
    AutoresetMode.DISABLED: "disabled",
}


@overload
def Record(
    env: Env[Any, Any], actor: Actor, table: str, *, priority_lag: int = 0
) -> "_RecordPlain": ...
@overload
def Record(
    env: VectorEnv, actor: Actor, table: str, *, priority_lag: int = 0
) -> "_RecordVector": ...
def Record(
    env: Env[Any, Any] | VectorEnv, actor: Actor, table: str, *, priority_lag: int = 0
) -> "_RecordPlain | _RecordVector":
    """A wrapper of `env`'s own kind that writes every step to `table`, in its spaces' dtypes.

    Its `step` also takes a writer's `extras` and `priority`. Closing it leaves `actor` open.
    """
    if isinstance(env, VectorEnv):
        return _RecordVector(env, actor, table, priority_lag)
    if isinstance(env, Env):
        return _RecordPlain(env, actor, table, priority_lag)
    raise InvalidInputError(f"env: expected a Gymnasium Env or VectorEnv, got {type(env).__name__}")


class _RecordPlain(Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env[Any, Any], actor: Actor, table: str, lag: int) -> None:
        super().__init__(env)
        self._obs, self._action = _nests(env.observation_space, env.action_space)
        self._writer, self._lag = actor.writer(table, priority_lag=lag), lag
        while isinstance(env, Wrapper) and not isinstance(env, Autoreset):
            env = env.env
        self._autoreset = env if isinstance(env, Autoreset) else None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with truncate_on_failure(self._writer):
            obs, info = self.env.reset(seed=seed, options=options)
            self._writer.reset(conformed(self._obs, obs))
        return obs, info

    def step(self, action: Any, *, extras: Any = None, priority: Any = None) -> _Step:
        taken, extras = copied(self._action, action), copied_extras(extras)
        only_resets = self._autoreset is not None and self._autoreset.autoreset
        if only_resets and self._lag and priority is not None:
            raise InvalidInputError(
                "Autoreset makes this call a reset, which priority_lag does not count, so it takes "
                "no priority: pass none, or call reset after each ending"
            )
        with truncate_on_failure(self._writer):
            obs, reward, terminated, truncated, info = self.env.step(action)
            final = _final_obs(info) if terminated or truncated else None
            if not only_resets:
                seen = conformed(self._obs, obs if final is None else final)
                self._writer.step(
                    taken, seen, reward, terminated, truncated, extras=extras, priority=priority
                )
            if only_resets or final is not None:
                self._writer.reset(conformed(self._obs, obs))
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        with contextlib.closing(self.env):
            self._writer.close()


class _RecordVector(VectorWrapper):
    def __init__(self, env: VectorEnv, actor: Actor, table: str, lag: int) -> None:
        super().__init__(env)
        count = env.num_envs
        if (at_once := _batch_size(env.unwrapped)) != count:
            raise InvalidInputError(
                f"env steps {at_once} of its {count} environments at a time, and Record needs all "
                f"of them in each step: leave out its batch_size"
            )
        singles = env.single_observation_space, env.single_action_space
        self._obs, self._action = map(_as_batched, _nests(*singles), singles)
        self._writer = actor.writer(
            table, num_envs=count, autoreset=_MODES[_mode(env)], priority_lag=lag
        )
        self._lead = (count,)
        self._latest: list[Array] = []  # a copy of each field of the latest observations
        self._ignores_masks = False

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first, since Gymnasium pops it
        with truncate_on_failure(self._writer):
            obs, info = self.env.reset(seed=seed, options=options)
            if mask is None or not self._latest or self._took_mask(options or {}):
                self._writer.reset(self._remember(obs), mask)
            else:
                self._reset_by_observations(obs, flags(mask, "reset_mask", self._lead))
        return obs, info

    def _took_mask(self, options: dict[str, Any]) -> bool:
        """Gymnasium's own two classes follow a mask that reaches them, and remove it."""
        follows_masks = isinstance(self.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return follows_masks and "reset_mask" not in options

    def _reset_by_observations(self, obs: Any, mask: Array) -> None:
        """Some environments reset everything whatever the mask, which only observations show."""
        before = self._latest
        _, leaf = next(leaves(self._obs, obs))
        if len(leaf) < len(mask):  # EnvPool returns only the rows that the mask picks
            picked = flatten(self._obs, obs, (int(mask.sum()),))
            for field, rows in zip(before, picked, strict=True):
                field[mask] = rows
            obs = _as_values(self._obs, before, self._lead)
        seen = self._remember(obs)
        self._ignores_masks |= any(
            not np.array_equal(as_rows(old[~mask]), as_rows(new[~mask]))
            for old, new in zip(before, self._latest, strict=True)
        )
        self._writer.reset(seen, None if self._ignores_masks else mask)

    def step(self, actions: Any, *, extras: Any = None, priority: Any = None) -> _Step:
        taken, extras = copied(self._action, actions, self._lead), copied_extras(extras)
        self._latest = []  # unknown if the step fails
        with truncate_on_failure(self._writer):
            obs, reward, terminated, truncated, info = self.env.step(actions)
            results = self._remember(obs), reward, terminated, truncated
            ended = np.count_nonzero(terminated) or np.count_nonzero(truncated)
            final = _final_obs(info) if ended else None
            self._writer.step(taken, *results, extras=extras, priority=priority, final_obs=final)
        return obs, reward, terminated, truncated, info

    def _remember(self, obs: Any) -> Any:
        self._latest = [array.copy() for array in flatten(self._obs, obs, self._lead)]
        return _as_values(self._obs, self._latest, self._lead)

    def close(self, **kwargs: Any) -> None:
        try:
            self._writer.close()
        finally:
            self.env.close(**kwargs)


def _nests(obs: Space[Any], action: Space[Any]) -> tuple[Nest, Nest]:
    return nest_of(zeros(obs, "obs"), "obs"), nest_of(zeros(action, "action"), "action")


class _ByEnvironment(Branch):
    """Gymnasium batches a Sequence of dicts or tuples as one of those for each environment."""

    def split(self, value: Any) -> list[Any]:
        if not isinstance(value, tuple | list) or not value:
            raise InvalidInputError(f"{self.path}: expected a tuple, with each environment's value")
        return list(zip(*map(super().split, value), strict=True))


def _as_batched(nest: Nest, space: Any) -> Nest:
    if not isinstance(nest, Branch):
        return nest
    if isinstance(space, spaces.Sequence):
        children = tuple(_as_batched(child, space) for child in nest.children)
        return _ByEnvironment(nest.path, nest.kind, nest.keys, children)
    parts = space.values() if isinstance(space, spaces.Dict) else space
    return dataclasses.replace(nest, children=tuple(map(_as_batched, nest.children, parts)))


def _final_obs(info: Any) -> Any:
    """The last observation, if the environment has reset in the step that ended an episode."""
    if isinstance(info, Mapping):  # Before 1.0, Gymnasium used the longer name.
        return info.get("final_obs", info.get("final_observation"))
    if isinstance(info, list):  # as from DictInfoToList
        finals = [_final_obs(each) for each in info]
        if any(each is not None for each in finals):
            return np.fromiter(finals, object)
    return None


def _batch_size(env: Any) -> int:
    """How many environments each step plays."""
    is_env_pool = hasattr(env, "all_env_ids")
    size: int = env.config["batch_size"] if is_env_pool else getattr(env, "batch_size", 0)
    return size or env.num_envs


def _mode(env: VectorEnv) -> AutoresetMode:
    mode = env.metadata.get("autoreset_mode")
    if env.metadata is env.unwrapped.metadata:
        # ALE's environments share one metadata dict, which holds the mode of the last one made.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidInputError(
            f"env.metadata['autoreset_mode'] must be a gymnasium.vector.AutoresetMode, to tell "
            f"where episodes end; got {mode!r}"
        ) from None


@contextlib.contextmanager
def truncate_on_failure(writer: Writer) -> Iterator[None]:
    """An environment may have moved on without its writer, and no episode may span that gap."""
    try:
        yield
    except BaseException:
        writer.close()
        raise


def zeros(space: Space[Any], path: str, ragged: bool = False) -> Any:
    """An empty value of the space; if `ragged`, of a stacked sequence of them."""
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, child_path(path, key), ragged) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zeros(part, child_path(path, n), ragged) for n, part in enumerate(space))
    if isinstance(space, spaces.Text) and not ragged:
        return ""
    if isinstance(space, spaces.Sequence) and space.stack and not ragged:
        return zeros(space.feature_space, path, ragged=True)
    if space.shape is None or space.dtype is None:
        advice = "Wrap the environment to drop it or to pad it"
        if isinstance(space, spaces.Sequence) and not ragged:
            advice = "Make it with stack=True"
        raise InvalidInputError(
            f"{path}: a {type(space).__name__} space has no fixed shape, so it can't be stored "
            f"here. {advice}"
        )
    if ragged:
        return Ragged.from_lengths(np.zeros((0, *space.shape), space.dtype), 0)
    return np.zeros(space.shape, space.dtype)


def nest_of(value: Any, part: str) -> Nest:
    return FieldTypes(ragged=(), jpeg=(), jpeg_quality=0).infer(value, part)


def conformed(nest: Nest, value: Any, lead: tuple[int, ...] = ()) -> Any:
    return _as_values(nest, flatten(nest, value, lead), lead)


def copied(nest: Nest, value: Any, lead: tuple[int, ...] = ()) -> Any:
    """A conformed copy, for what an environment's `step` could overwrite before it is written."""
    return _as_values(nest, [array.copy() for array in flatten(nest, value, lead)], lead)


def _as_values(nest: Nest, arrays: list[Array], lead: tuple[int, ...]) -> Any:
    """The reverse of `flatten`, which gives blobs for the fields that vary in size."""
    pairs = zip(fields_of(nest), arrays, strict=True)
    return unflatten(nest, (f.decode(array, lead) if f.varies else array for f, array in pairs))


def copied_extras(extras: Any, path: str = "extras") -> Any:
    """Extras may well hold the action or the last observation."""
    if isinstance(extras, Mapping):
        return {key: copied_extras(part, child_path(path, key)) for key, part in extras.items()}
    if isinstance(extras, tuple | list):
        parts = [copied_extras(part, child_path(path, n)) for n, part in enumerate(extras)]
        return getattr(extras, "_make", type(extras))(parts)
    if extras is None or isinstance(extras, str | bytes | int | float | np.generic):
        return extras
    is_text = isinstance(extras, np.ndarray) and extras.dtype.kind in "OSUT"
    if is_text or isinstance(extras, Ragged | bytearray):
        return copy.deepcopy(extras)
    return as_array(extras, path).copy()
