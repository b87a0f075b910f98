"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

from typing import Any, NoReturn

from replay_client import InvalidInputError
from replay_client.integrations._extras import needs_extra

with needs_extra("sb3"):
    from stable_baselines3.common import buffers, type_aliases
    from stable_baselines3.common.vec_env import VecNormalize

from replay_server.integrations import buffer

__all__ = ["ReplayBuffer"]

_HINDSIGHT_OPTIONS = {"n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "env"}
_ARRAYS = {"observations", "next_observations", "actions", "rewards", "dones", "timeouts"}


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
        if optimize_memory_usage:  # with it, a second `learn` writes into the buffer's arrays
            raise InvalidInputError(
                "leave optimize_memory_usage out: this buffer stores each observation once anyway"
            )
        self.optimize_memory_usage = False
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

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> NoReturn:
        raise InvalidInputError("the server chooses what is drawn, not an index: use sample")

    def __getattr__(self, name: str) -> NoReturn:
        hint = ": its data is in the server, so use sample" if name in _ARRAYS else ""
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{hint}")
