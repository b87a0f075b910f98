"""Transitions over one step or several."""

from dataclasses import dataclass

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.limits import real_number
from replay_common.views.stacks import stacks, timeline
from replay_common.views.view import ADDRESS_BYTES, Reader, StepBytes, View, Window


@dataclass(frozen=True)
class Transitions(View):
    """A step with its discounted reward over up to `n_step` steps, and what follows them."""

    name = "transitions"

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1

    def __post_init__(self) -> None:
        self._check_numbers(n_step=1, frame_stack=1)
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))

    @property
    def window(self) -> Window:
        return Window(back=self.frame_stack - 1, ahead=self.n_step)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return "obs", "next_obs"

    @property
    def computed_names(self) -> tuple[str, ...]:
        return "discount", "terminated", "truncated"

    def cost(self, step: StepBytes) -> int:
        frames = self.frame_stack * (2 * step.obs + (self.n_step + 1) * ADDRESS_BYTES)
        return frames + step.rest + (self.n_step - 1) * step.reward

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        powers = self.gamma ** np.arange(self.n_step + 1)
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
            ("discount", None): ~flags["terminated", None] * powers.astype(np.float32)[taken],
            **flags,
            **reader.rows("extras", slots),
        }
