"""Sequences of one length, inside one episode."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.errors import InvalidInputError
from replay_common.views.stacks import stacks, timeline
from replay_common.views.view import ADDRESS_BYTES, Reader, StepBytes, View, Window


@dataclass(frozen=True)
class Sequences(View):
    """`past` steps before a drawn step, and `length` steps from it on.

    With `pad`, zeros fill what lies outside the episode. Without it only windows that fit are
    drawn, which makes endings rare: so there is no default. `keys` adds each step's, for `update`.
    """

    name = "sequences"

    length: int
    _: KW_ONLY
    pad: bool
    past: int = 0
    period: int = 1
    frame_stack: int = 1
    extras: Literal["all", "first"] = "all"
    keys: bool = False

    def __post_init__(self) -> None:
        self._check_flag("pad")
        self._check_flag("keys")
        self._check_numbers(length=1, past=0, period=1, frame_stack=1)
        if self.extras not in ("all", "first"):
            raise InvalidInputError(f"extras must be 'all' or 'first'; got {self.extras!r}")

    @property
    def window(self) -> Window:
        return Window(
            back=self.past + self.frame_stack - 1,
            ahead=self.length,
            inside=not self.pad,
            earliest=0 if self.pad else self.past,
            period=self.period,
        )

    @property
    def steps_per_draw(self) -> int:
        return self.length

    @property
    def computed_names(self) -> tuple[str, ...]:
        return "terminated", "truncated", "mask", *(("keys",) if self.keys else ())

    @property
    def is_in_version_1(self) -> bool:
        return not self.keys

    def cost(self, step: StepBytes) -> int:
        steps = self.past + self.length
        return (steps + 1) * self.frame_stack * (step.obs + ADDRESS_BYTES) + steps * step.rest

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        line = timeline(reader, reader.ahead(slots, self.length), self.window.back)
        seen = line[:, self.frame_stack - 1 :]  # [batch, time + 1]
        frames = stacks(line, self.frame_stack) if self.frame_stack > 1 else seen
        steps = seen[:, :-1]
        mask = steps > 0
        first_real = steps[np.arange(len(slots)), mask.argmax(axis=1)]
        return {
            **reader.observations("obs", frames),
            **reader.rows("action", steps),
            **reader.rows("reward", steps),
            **reader.flags(seen[:, 1:]),
            ("mask", None): mask,
            **reader.rows("extras", first_real if self.extras == "first" else steps),
            **({("keys", None): reader.keys(steps)} if self.keys else {}),
        }

    def options(self) -> dict[str, Any]:
        options = super().options()
        options["first_extras"] = options.pop("extras") == "first"
        return options

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        options["extras"] = "first" if options.pop("first_extras") else "all"
        return cls(**options)
