"""Plain items, as they went in. It is the only view of them, so nobody has to name it."""

from dataclasses import dataclass

from replay_common.arrays import Array
from replay_common.drawn import Outputs
from replay_common.views.view import Reader, StepBytes, View, Window


@dataclass(frozen=True)
class Items(View):
    name = "items"

    @property
    def window(self) -> Window:
        return Window()

    @property
    def observation_names(self) -> tuple[str, ...]:
        return ()

    @property
    def is_in_version_1(self) -> bool:
        return True

    def cost(self, step: StepBytes) -> int:
        return step.rest

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        return reader.rows("item", slots)
