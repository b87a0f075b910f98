"""Records a PettingZoo parallel environment as one joint episode of all its agents."""

import contextlib
from collections.abc import Mapping
from typing import Any

from replay_client import Actor, InvalidInputError
from replay_common.extras import needs_extra
from replay_common.nests import child_path

with needs_extra("pettingzoo"):
    from pettingzoo import ParallelEnv  # type: ignore[import-untyped]
    from pettingzoo.utils.wrappers import BaseParallelWrapper  # type: ignore[import-untyped]

from replay_client.integrations.gymnasium import (
    conformed,
    copied,
    copied_extras,
    nest_of,
    truncate_on_failure,
    zeros,
)

__all__ = ["Record"]

_ByAgent = dict[Any, Any]


class Record(BaseParallelWrapper):  # type: ignore[misc]
    """Writes every step to `table`. An episode ends when no agent remains.

    `obs`, `action` and `reward` have an entry for each possible agent, of zeros while it is absent.
    `obs[agent]` holds `obs`, `present` (this observation is real, as an agent's last one is) and
    `terminated` (it is the one on which the agent terminated).
    """

    def __init__(self, env: Any, actor: Actor, table: str, *, priority_lag: int = 0) -> None:
        if not isinstance(env, ParallelEnv):
            raise InvalidInputError(
                f"env: expected a PettingZoo ParallelEnv, as parallel_env() makes; "
                f"got {type(env).__name__}"
            )
        if not getattr(env, "possible_agents", None):
            raise InvalidInputError("env has no possible_agents, which a table's schema needs")
        super().__init__(env)
        self._absent = {
            agent: {
                "obs": zeros(env.observation_space(agent), child_path("obs", agent)),
                "present": False,
                "terminated": False,
            }
            for agent in env.possible_agents
        }
        self._idle = {
            agent: zeros(env.action_space(agent), child_path("action", agent))
            for agent in env.possible_agents
        }
        self._obs, self._action = nest_of(self._absent, "obs"), nest_of(self._idle, "action")
        self._acting: list[Any] = []
        self._writer = actor.writer(table, priority_lag=priority_lag)

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[_ByAgent, _ByAgent]:
        with truncate_on_failure(self._writer):
            obs, infos = self.env.reset(seed=seed, options=options)
            self._acting = list(self.env.agents)
            self._writer.reset(self._joint(obs, {}, self._acting))
        return obs, infos

    def step(
        self, actions: Mapping[Any, Any], *, extras: Any = None, priority: Any = None
    ) -> tuple[_ByAgent, _ByAgent, _ByAgent, _ByAgent, _ByAgent]:
        acted = self._acting
        if not acted:
            raise InvalidInputError("no agent is in play: call reset first, and after each ending")
        if missing := [agent for agent in acted if agent not in actions]:
            raise InvalidInputError(f"actions: none came for the agents {missing}")
        taken = copied(self._action, self._idle | {agent: actions[agent] for agent in acted})
        extras = copied_extras(extras)
        with truncate_on_failure(self._writer):
            obs, rewards, terminations, truncations, infos = self.env.step(actions)
            self._acting = list(self.env.agents)
            over = not self._acting
            # If any of the last agents was only truncated, its future still counts.
            terminated = over and all(terminations.get(agent) for agent in acted)
            self._writer.step(
                taken,
                self._joint(obs, terminations, acted + self._acting),
                {agent: rewards.get(agent, 0.0) for agent in self._idle},
                terminated,
                over and not terminated,
                extras=extras,
                priority=priority,
            )
        return obs, rewards, terminations, truncations, infos

    def close(self) -> None:
        with contextlib.closing(self.env):
            self._writer.close()

    def _joint(self, obs: _ByAgent, terminations: _ByAgent, agents: list[Any]) -> Any:
        if unknown := [agent for agent in agents if agent not in self._absent]:
            raise InvalidInputError(f"the agents {unknown} are not among env.possible_agents")
        present = {
            agent: {"obs": obs[agent], "present": True, "terminated": bool(terminations.get(agent))}
            for agent in agents
            if agent in obs
        }
        return conformed(self._obs, self._absent | present)
