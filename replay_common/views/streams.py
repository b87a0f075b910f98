"""Windows without padding, which run on from one episode into another."""

from dataclasses import dataclass

import numpy as np

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.views.view import ADDRESS_BYTES, Reader, StepBytes, View, Window


@dataclass(frozen=True)
class Streams(View):
    """`length` rows from a drawn step on, a row for each observation, as world models train.

    After an ending, a window goes on from the start of an episode that is picked evenly.
    """

    name = "streams"

    length: int

    def __post_init__(self) -> None:
        self._check_numbers(length=1)

    @property
    def window(self) -> Window:
        return Window(back=1, ahead=self.length)  # the first row's reward is the step's before

    @property
    def steps_per_draw(self) -> int:
        return self.length

    @property
    def computed_names(self) -> tuple[str, ...]:
        return "is_first", "is_last", "is_terminal", "keys"

    def cost(self, step: StepBytes) -> int:
        return self.length * (step.obs + step.rest + 3 * ADDRESS_BYTES)

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        rows = self._addresses(reader, slots)
        before = np.empty_like(rows)  # no slot where a row is its episode's first
        before[:, 0], before[:, 1:] = reader.behind(slots, 1)[1], rows[:, :-1]
        return {
            **reader.observations("obs", rows),
            **reader.rows("action", rows),
            **reader.rows("reward", before),
            **reader.rows("extras", rows),
            ("is_first", None): before <= 0,
            ("is_last", None): rows < 0,
            ("is_terminal", None): reader.flags(rows)["terminated", None],
            ("keys", None): reader.keys(rows),
        }

    def _addresses(self, reader: Reader, slots: Array) -> Array:
        """[batch, length]. Each window is planned as pieces of episodes, and then followed."""
        length, (_, later) = self.length, reader.extent(slots)
        ending = np.flatnonzero(later + 2 < length)  # the drawn step, and the last observation
        # An episode has at least two rows, so that many more fill any window.
        most = (length - 1) // 2 if len(ending) else 0
        firsts, counts = np.zeros((2, len(slots), 1 + most), np.int64)
        firsts[:, 0], counts[:, 0] = slots, later + 2
        if most:
            starts = reader.episode_starts(len(ending) * most, length)
            if starts is None:  # all have lost their starts, so a window begins again at its own
                starts = np.repeat(slots[ending], most)
            firsts[ending, 1:] = starts.reshape(-1, most)
            counts[ending, 1:] = reader.extent(starts)[1].reshape(-1, most) + 2
        counts = np.minimum(counts, length + counts - counts.cumsum(axis=1))
        used = counts > 0
        return reader.follow(firsts[used], counts[used]).reshape(-1, length)
