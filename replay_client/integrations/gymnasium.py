"""Records a Gymnasium environment, plain or vector, as it is played."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, overload

import numpy as np

from replay_client import Actor, InvalidInputError, Writer
from replay_client.data.schema import Nest, child_path, flatten, infer, unflatten
from replay_client.integrations._extras import needs_extra

with needs_extra("gymnasium"):
    from gymnasium import Env, Space, Wrapper, spaces
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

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
        writer = actor.writer(table, priority_lag=lag)
        self._recorder = _Recorder(writer, env.observation_space, env.action_space, ())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._recorder.reset(self.env, seed, options, None)

    def step(self, action: Any, *, extras: Any = None, priority: Any = None) -> _Step:
        return self._recorder.step(self.env, action, extras, priority)

    def close(self) -> None:
        with contextlib.closing(self.env):
            self._recorder.writer.close()


class _RecordVector(VectorWrapper):
    def __init__(self, env: VectorEnv, actor: Actor, table: str, lag: int) -> None:
        super().__init__(env)
        count = env.num_envs
        if (at_once := getattr(env.unwrapped, "batch_size", count)) != count:
            raise InvalidInputError(
                f"env steps {at_once} of its {count} environments at a time, and Record needs all "
                f"of them in each step: leave out its batch_size"
            )
        writer = actor.writer(table, num_envs=count, autoreset=_MODES[_mode(env)], priority_lag=lag)
        self._recorder = _Recorder(
            writer, env.single_observation_space, env.single_action_space, (count,)
        )

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # read first, since Gymnasium pops it
        return self._recorder.reset(self.env, seed, options, mask)

    def step(self, actions: Any, *, extras: Any = None, priority: Any = None) -> _Step:
        return self._recorder.step(self.env, actions, extras, priority)

    def close(self, **kwargs: Any) -> None:
        try:
            self._recorder.writer.close()
        finally:
            self.env.close(**kwargs)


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


class _Recorder:
    """Plays an environment and its writer together. `lead` is the axis of environments, if any."""

    def __init__(
        self, writer: Writer, obs: Space[Any], action: Space[Any], lead: tuple[int, ...]
    ) -> None:
        self.writer, self._lead = writer, lead
        self._obs = infer(zeros(obs, "obs"), "obs")
        self._action = infer(zeros(action, "action"), "action")

    def reset(self, env: Any, seed: Any, options: Any, mask: Any) -> tuple[Any, dict[str, Any]]:
        with cut_on_failure(self.writer):
            obs, info = env.reset(seed=seed, options=options)
            self.writer.reset(conformed(self._obs, obs, self._lead), mask)
        return obs, info

    def step(self, env: Any, action: Any, extras: Any, priority: Any) -> _Step:
        taken, extras = snapshot(self._action, action, self._lead), kept(extras, self._lead)
        with cut_on_failure(self.writer):
            obs, reward, terminated, truncated, info = env.step(action)
            seen = conformed(self._obs, obs, self._lead)
            self.writer.step(
                taken, seen, reward, terminated, truncated, info, extras=extras, priority=priority
            )
        return obs, reward, terminated, truncated, info


@contextlib.contextmanager
def cut_on_failure(writer: Writer) -> Iterator[None]:
    """An environment may have moved on without its writer, and no episode may span that gap."""
    try:
        yield
    except BaseException:
        writer.close()
        raise


def zeros(space: Space[Any], path: str) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: zeros(part, child_path(path, key)) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(zeros(part, child_path(path, n)) for n, part in enumerate(space.spaces))
    if space.shape is None or space.dtype is None:
        raise InvalidInputError(
            f"{path}: a {type(space).__name__} space has no fixed shape, so it can't be stored. "
            f"Wrap the environment to drop it or to pad it"
        )
    return np.zeros(space.shape, space.dtype)


def conformed(nest: Nest, value: Any, lead: tuple[int, ...] = ()) -> Any:
    return unflatten(nest, iter(flatten(nest, value, lead)))


def snapshot(nest: Nest, value: Any, lead: tuple[int, ...] = ()) -> Any:
    """A conformed copy, for what an environment's `step` could overwrite before it is written."""
    return unflatten(nest, (array.copy() for array in flatten(nest, value, lead)))


def kept(extras: Any, lead: tuple[int, ...] = ()) -> Any:
    """A snapshot of extras, which may well hold the action or the last observation."""
    return None if extras is None else snapshot(infer(extras, "extras", bool(lead)), extras, lead)
