"""Two `replay_buffer_class`es for Stable-Baselines3's off-policy algorithms."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from replay_client import Hindsight, InvalidInputError, ReplayTimeoutError, Transitions
from replay_client.reading import table_spec
from replay_common import limits
from replay_common.arrays import Array, Rows
from replay_common.draws import NONE_DRAWABLE
from replay_common.extras import needs_extra
from replay_common.fields import Field
from replay_common.nests import Branch, fields_of, unflatten
from replay_common.schema import Schema
from replay_common.steps import TRUNCATED
from replay_common.variable_fields import TextField

with needs_extra("sb3"):
    from stable_baselines3 import her
    from stable_baselines3.common import buffers, preprocessing, type_aliases
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from replay_server.integrations import _infos, _spaces, buffer
from replay_server.integrations._blocks import TransitionRows

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

_HINDSIGHT_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "env"}
_GOALS = "achieved_goal", "desired_goal"
_INFO, _START = TextField("extras['info']"), Field("extras['start']", "int64", ())
_REDRAW_BYTES, _DRAW_OVERHEAD = 8 * limits.MIB, 256  # in one draw; and for each of its rows
_NO_EPISODE = (
    "Unable to sample before the end of the first episode, since hindsight draws only from "
    "episodes that have ended and are still held. Make learning_starts and buffer_size larger "
    "than n_envs times the longest episode"
)


def _copy(make: Callable[["ReplayBuffer"], Any]) -> Any:
    """A property that is kept until the buffer changes, so that a loop over its rows is cheap."""

    def get(self: "ReplayBuffer") -> Any:
        with self._lock:
            if make.__name__ not in self._copies:
                self._copies[make.__name__] = make(self)
            return self._copies[make.__name__]

    return property(get)


def _read_only(array: Array) -> Array:
    """A write to a copy would never reach the table, so it must raise."""
    array.flags.writeable = False
    return array


class ReplayBuffer(buffer.ReplayBuffer, buffers.ReplayBuffer):
    """The drop-in buffer, with `VecNormalize`. Its options go in `replay_buffer_kwargs`.

    Stable-Baselines3 insists on its own class as a base. That constructor is never run, since it
    would allocate the whole buffer.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        if hindsight := sorted(_HINDSIGHT_OPTIONS & options.keys()):
            raise InvalidInputError(
                f"{hindsight[0]} is an option of hindsight relabelling: for that, use "
                f"replay_server.integrations.sb3.HerReplayBuffer"
            )
        self.optimize_memory_usage = optimize_memory_usage
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            handle_timeout_termination=handle_timeout_termination,
            **options,
        )

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """With `env`, observations and rewards are normalized by its present statistics."""
        drawn = self._draw(batch_size, lambda rewards: self._normalize_reward(rewards, env))
        drawn = drawn._replace(
            observations=self._normalize_obs(drawn.observations, env),
            next_observations=self._normalize_obs(drawn.next_observations, env),
        )
        if isinstance(drawn.observations, dict):
            return type_aliases.DictReplayBufferSamples(*self._on_device(drawn))
        return type_aliases.ReplayBufferSamples(*self._on_device(drawn))

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self._adds % self.buffer_size

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self._adds >= self.buffer_size

    @property
    def obs_shape(self) -> Any:  # type: ignore[override]
        return preprocessing.get_obs_shape(self.observation_space)

    @property
    def action_dim(self) -> int:  # type: ignore[override]
        return preprocessing.get_action_dim(self.action_space)

    @_copy
    def observations(self) -> Any:
        return self._observations(lambda block: block.obs)

    @_copy
    def next_observations(self) -> Any:
        return self._observations(lambda block: block.next_obs)

    @_copy
    def actions(self) -> Any:
        [ring] = self._rings([self._action], lambda block: block.rest[:1])
        return ring.reshape(*ring.shape[:2], -1)

    @_copy
    def rewards(self) -> Any:
        return self._rings([*fields_of(self._schema.parts["reward"])], lambda b: b.rest[1:2])[0]

    @_copy
    def dones(self) -> Any:
        dones = (self._endings != 0).astype(np.float32)
        # With optimize_memory_usage, a second `learn` writes to the newest row of `dones`, since
        # Stable-Baselines3's buffer would overwrite that row's next observations. This buffer
        # keeps them, so the write is allowed and has no effect.
        return dones if self.optimize_memory_usage else _read_only(dones)

    @_copy
    def timeouts(self) -> Any:
        return _read_only((self._endings == TRUNCATED).astype(np.float32))

    def _observations(self, pick: Callable[[TransitionRows], list[Rows]]) -> Any:
        rings = self._rings(list(fields_of(self._obs)), pick)
        shaped = (ring if ring.ndim > 2 else ring[..., None] for ring in rings)
        return unflatten(self._obs, shaped)

    def _rings(
        self, fields: list[Field], pick: Callable[[TransitionRows], list[Rows]]
    ) -> list[Array]:
        """[buffer_size, n_envs, *shape] for each field, with zeros where nothing was added."""
        if self._address is not None or self._autoreset == "next_step":
            raise AttributeError(
                "with an address, or with autoreset='next_step', the table is no ring of this "
                "buffer's adds, so there are no arrays of observations, actions or rewards: "
                "use sample"
            )
        rings = [np.zeros((self._endings.size, *field.shape), field.dtype) for field in fields]
        if not self._is_empty():
            for block in self._connected().blocks():
                for ring, field, rows in zip(rings, fields, pick(block), strict=True):
                    ring[self._places(block.ages)] = field.decode(rows, (len(rows),))
        return [_read_only(ring.reshape(self._endings.shape + ring.shape[1:])) for ring in rings]

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> NoReturn:
        raise InvalidInputError("the server chooses what is drawn, not an index: use sample")


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):  # type: ignore[override]
    """Takes the arguments of Stable-Baselines3's hindsight buffer, and gives the same samples.

    It is a class of its own because algorithms hand their `env` only to heirs of that buffer.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        env: VecEnv,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: her.GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        address: str | Sequence[str] | None = None,
        table: str = "uniform",
    ) -> None:
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            address=address,
            table=table,
        )
        _check_goals(self._obs)
        self.env, self.copy_info_dict, self.n_sampled_goal = env, copy_info_dict, n_sampled_goal
        self.her_ratio = 1 - 1 / (limits.real_number("n_sampled_goal", n_sampled_goal, 0) + 1)
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self._forget_episodes()

    def _forget_episodes(self) -> None:
        # Counted in adds: where each environment's present episode began, and the latest beginning
        # of an episode that has ended.
        self._starts, self._latest_start = np.zeros(self.n_envs, np.int64), -1

    def add(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        with self._lock:
            super().add(*args, **kwargs)
            self._end_episodes(self._endings[self.pos - 1] != 0)

    def truncate_last_trajectory(self) -> None:
        """Ends the open episodes as a time limit would, so that they can be drawn."""
        with self._lock:
            if not (unfinished := self._starts != self._adds).any():
                return
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated", stacklevel=2
            )
            if self._recorder is not None:
                self._recorder.close()
                self._recorder = None
            self._endings[self.pos - 1, unfinished] = TRUNCATED
            self._end_episodes(unfinished)
            self._copies.clear()

    def _end_episodes(self, ended: Array) -> None:
        self._latest_start = int(self._starts[ended].max(initial=self._latest_start))
        self._starts = np.where(ended, self._adds, self._starts)

    def reset(self) -> None:
        with self._lock:
            super().reset()
            self._forget_episodes()

    def __getstate__(self) -> dict[str, Any]:
        """Without the environment, which may not pickle. `set_env` gives a copy its own."""
        with self._lock:
            state = super().__getstate__()
        state["attributes"]["env"] = None
        return state

    @property
    def _schema(self) -> Schema:
        stored = {"start": _START} if self._address is None else {}
        stored |= {"info": _INFO} if self.copy_info_dict else {}
        extras = Branch("extras", "dict", tuple(stored), tuple(stored.values()))
        return Schema(super()._schema.parts | ({"extras": extras} if stored else {}))

    def _extras(self, infos: Any) -> dict[str, Array] | None:
        extras: dict[str, Array] = {"start": self._starts} if self._address is None else {}
        if self.copy_info_dict:
            extras["info"] = _infos.to_texts(infos, self.n_envs)
        return extras or None

    def _draw(
        self, batch_size: int, scaled: Callable[[Array], Array]
    ) -> buffer.ReplayBufferSamples:
        """Stable-Baselines3 drops a whole episode once its first step is overwritten.

        A table keeps the other steps, so on the buffer's own server those rows are drawn again.
        """
        batch_size = limits.whole_number("batch_size", batch_size, 1)
        relabelled = int(self.her_ratio * batch_size)  # rounded as the original rounds it
        missing = {False: batch_size - relabelled, True: relabelled}
        found: dict[bool, list[Any]] = {False: [], True: []}
        size, most = batch_size, _REDRAW_BYTES // (self._schema.row_bytes + _DRAW_OVERHEAD)
        while any(missing.values()):
            oldest = max(self._adds - self.buffer_size, 0)
            if self._address is None and self._latest_start < oldest and not self._closed:
                raise RuntimeError(_NO_EPISODE)
            data = self._relabelled(size, relabelled / batch_size)
            whole = data["extras"]["start"] >= oldest if self._address is None else True
            for kind in missing:
                rows = np.flatnonzero(whole & (data["relabelled"] == kind))[: missing[kind]]
                found[kind].append(_rows_of(data, rows))
                missing[kind] -= len(rows)
            size = max(min(2 * size, most), batch_size)  # since nearly all rows may be refused
        if relabelled:  # they go last, and are judged in one call, as in the original
            judged = _joined(found[True])
            found[True] = [judged | {"reward": self._rewards(judged)}]
        return self._one_step_samples(_joined(found[False] + found[True]), scaled)

    def _relabelled(self, batch_size: int, ratio: float) -> Any:
        """Waits for a busy server or for the table's ratio, but not for an episode to end."""
        strategy: Any = _strategy(self.goal_selection_strategy).name.lower()
        view = Transitions(hindsight=Hindsight(_not_judged_yet, strategy=strategy, ratio=ratio))
        learner, timeout = self._flushed().learner, 0
        while True:
            try:
                return learner.sample(self._table, batch_size, view=view, timeout=timeout).data
            except ReplayTimeoutError as error:
                too_few = learner.info(self._table).size < table_spec(learner, self._table).min_size
                if too_few or NONE_DRAWABLE in str(error):
                    raise RuntimeError(f"{_NO_EPISODE} ({error})") from None
                timeout = 2 * timeout + 1

    def _rewards(self, data: Any) -> Array:
        if self.env is None:
            raise InvalidInputError(
                "a HerReplayBuffer needs an environment for compute_reward: call set_env first"
            )
        goal = _check_goals(self._obs)
        achieved, desired = (data["next_obs"][key] for key in _GOALS)
        goals = (_spaces.as_sampled(goal, each) for each in (achieved, desired))
        infos: Any = [{} for _ in achieved]
        if self.copy_info_dict:
            infos = _infos.from_texts(data["extras"]["info"])
        [rewards] = self.env.env_method("compute_reward", *goals, infos, indices=[0])
        return np.asarray(rewards, np.float32).reshape(-1)


def _check_goals(obs: Any) -> Field:
    """Returns the field that both are like."""
    parts = dict(zip(obs.keys, obs.children, strict=True)) if isinstance(obs, Branch) else {}
    achieved, desired = map(parts.get, _GOALS)
    if not (
        isinstance(achieved, Field) and isinstance(desired, Field) and achieved.is_like(desired)
    ):
        raise InvalidInputError(
            f"HerReplayBuffer needs a Dict of observations, with {_GOALS[0]} and {_GOALS[1]} of "
            f"one dtype and shape; got {', '.join(map(str, fields_of(obs)))}"
        )
    return achieved


def _strategy(given: Any) -> her.GoalSelectionStrategy:
    by_name = her.GoalSelectionStrategy.__members__
    strategy = by_name.get(given.upper()) if isinstance(given, str) else given
    if not isinstance(strategy, her.GoalSelectionStrategy):
        raise InvalidInputError(
            f"goal_selection_strategy must be 'future', 'final', 'episode' or a "
            f"GoalSelectionStrategy; got {given!r}"
        )
    return strategy


def _not_judged_yet(achieved: Array, desired: Array, extras: Any) -> Array:
    return np.zeros(len(achieved))


def _rows_of(data: Any, rows: Array) -> Any:
    if isinstance(data, dict):
        return {key: _rows_of(each, rows) for key, each in data.items()}
    return data[rows]


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], dict):
        return {key: _joined([each[key] for each in parts]) for key in parts[0]}
    return np.concatenate(parts)
