"""Transitions over one step or several."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.errors import InvalidInputError
from replay_common.limits import real_number
from replay_common.views.hindsight import Hindsight
from replay_common.views.stacks import stacks, timeline
from replay_common.views.view import ADDRESS_BYTES, Completion, Reader, StepBytes, View, Window


@dataclass(frozen=True)
class Transitions(View):
    """A step with its discounted reward over up to `n_step` steps, and what follows them."""

    name = "transitions"

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    hindsight: Hindsight | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._check_numbers(n_step=1, frame_stack=1)
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))
        if not isinstance(self.hindsight, Hindsight | None):
            raise InvalidInputError(f"hindsight must be a Hindsight(...); got {self.hindsight!r}")
        if self.hindsight and self.n_step > 1:
            raise InvalidInputError(
                f"hindsight needs n_step=1, since the rewards that n_step={self.n_step} adds up "
                f"were for another goal"
            )

    @property
    def window(self) -> Window:
        return Window(back=self.frame_stack - 1, ahead=self.n_step)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return "obs", "next_obs"

    @property
    def computed_names(self) -> tuple[str, ...]:
        return "discount", "terminated", "truncated"

    @property
    def is_in_version_1(self) -> bool:
        return True

    def split(self) -> tuple[View, Completion | None]:
        if (hindsight := self.hindsight) is None:
            return self, None
        # Imported here, since both are built on this view.
        from replay_common.views.goals import Goals
        from replay_common.views.relabelling import relabel

        paths = hindsight.achieved, hindsight.desired
        goals = Goals(self.gamma, self.frame_stack, hindsight.strategy, *paths)
        return goals, functools.partial(relabel, hindsight)

    def options(self) -> dict[str, Any]:
        return {"n_step": self.n_step, "gamma": self.gamma, "frame_stack": self.frame_stack}

    def cost(self, step: StepBytes) -> int:
        frames = self.frame_stack * (2 * step.obs + (self.n_step + 1) * ADDRESS_BYTES)
        return frames + step.rest + (self.n_step - 1) * step.reward

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        powers = _powers(self.gamma, self.n_step)
        ahead = reader.ahead(slots, self.n_step)  # [n_step + 1, batch]
        taken: Array | int = 1  # steps in each transition: fewer than n_step at an episode's end
        draws: Array | slice = slice(None)
        if self.n_step == 1:
            rewards = reader.rows("reward", slots)
        else:
            taken, draws = np.count_nonzero(ahead[:-1] > 0, axis=0), np.arange(len(slots))
            rewards = reader.rows("reward", ahead[:-1])
            for label, rows in rewards.items():
                summed = np.einsum("t,tbr->br", powers[:-1], rows.view(np.float32))
                rewards[label] = summed.astype(np.float32).view(np.uint8)
        first, last = slots, ahead[taken, draws]
        flags = reader.flags(last)
        if self.frame_stack > 1:
            stacked = stacks(timeline(reader, ahead, self.frame_stack - 1), self.frame_stack)
            first, last = stacked[:, 0], stacked[draws, taken]
        return {
            **reader.observations("obs", first),
            **reader.observations("next_obs", last),  # while their neighbours are in the cache
            **reader.rows("action", slots),
            **rewards,
            ("discount", None): ~flags["terminated", None] * np.float32(powers[taken]),
            **flags,
            **reader.rows("extras", slots),
        }


@functools.lru_cache(maxsize=64)
def _powers(gamma: float, highest: int) -> Array:
    return gamma ** np.arange(highest + 1)
