"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from replay_client import InvalidInputError
from replay_common.arrays import Array, Rows
from replay_common.extras import needs_extra
from replay_common.fields import Field
from replay_common.nests import fields_of, unflatten
from replay_common.steps import TRUNCATED

with needs_extra("sb3"):
    from stable_baselines3.common import buffers, preprocessing, type_aliases
    from stable_baselines3.common.vec_env import VecNormalize

from replay_server.integrations import buffer
from replay_server.integrations._blocks import TransitionRows

__all__ = ["ReplayBuffer"]

_HINDSIGHT_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "env"}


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
                f"{hindsight[0]} is an option of HerReplayBuffer, and this buffer does no "
                f"hindsight relabelling: keep Stable-Baselines3's own for that"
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
        return self._rings([self._schema.fields[-1]], lambda block: block.rest[1:])[0]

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
