"""What every view says about itself, and what it may ask of a shard."""

import abc
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from replay_common import limits
from replay_common.arrays import Array, picked
from replay_common.drawn import Drawn, Label, Outputs
from replay_common.errors import InvalidInputError

ADDRESS_BYTES = 16  # the memory that it takes to find one frame, however small the frame is


class Window(NamedTuple):
    """The steps that must be held around a drawn step. Views with equal windows share an index."""

    back: int = 0  # earlier steps, as far as the episode has them
    ahead: int = 1  # steps from the drawn one on
    inside: bool = False  # all `ahead` steps must exist; otherwise the episode's end will do
    earliest: int = 0  # the lowest step number that may be drawn
    period: int = 1  # the step's number must be a multiple of this
    whole: bool = False  # only the first steps of finished episodes, all equally likely

    @property
    def span(self) -> int:
        return self.back + self.ahead


class StepBytes(NamedTuple):
    obs: int
    rest: int  # of the action, reward and extras together; or of an item
    reward: int


class Reader(Protocol):
    """A shard's steps, by address.

    A positive address is a step's slot, and stands for the observation acted on too. A negative one
    is the observation after an episode's newest step. 0 is padding, and reads as zeros. Addresses
    may have any shape, and outputs have that shape and then an axis of bytes.
    """

    def ahead(self, slots: Array, steps: int) -> Array:
        """[steps + 1, slots]: the slots themselves, then the addresses that follow each."""

    def behind(self, slots: Array, steps: int) -> Array:
        """The same, going back in time."""

    def rows(self, part: str, addresses: Array) -> Outputs:
        """The fields of "action", "reward", "extras" or "item", under that name."""

    def observations(self, name: str, addresses: Array) -> Outputs:
        """The fields of the observations, under this name."""

    def flags(self, addresses: Array) -> Outputs:
        """Whether the episode "terminated" or was "truncated" on reaching each observation."""

    def episode_lengths(self, slots: Array) -> Array: ...

    def whole_episodes(self, firsts: Array) -> Array:
        """The slots of the finished episodes that have these first slots, end to end."""


class View(abc.ABC):
    """A view is a frozen dataclass of its options, which it checks in `__post_init__`."""

    name: ClassVar[str]  # of its module, and of its field in replay.proto
    length_varies: ClassVar[bool] = False  # only `count_steps` can tell how large a draw is

    @property
    @abc.abstractmethod
    def window(self) -> Window: ...

    @abc.abstractmethod
    def cost(self, step: StepBytes) -> int:
        """About the memory that one draw takes to make; if `length_varies`, one of its steps."""

    @abc.abstractmethod
    def gather(self, reader: Reader, slots: Array) -> Outputs:
        """On the shard: the data for these drawn steps, whose windows are all held."""

    @property
    def steps_per_draw(self) -> int:
        """What a draw counts as in `sampled` and the ratio; if `length_varies`, the least."""
        return 1

    @property
    def observation_names(self) -> tuple[str, ...]:
        """The keys of a batch's data that are nested as observations."""
        return ("obs",)

    @property
    def computed_names(self) -> tuple[str, ...]:
        """The keys of a batch's data that are no stored field, for `fields=` to name."""
        return ()

    def needs(self, labels: frozenset[Label]) -> frozenset[Label]:
        """The outputs of `gather` from which `arrange` makes these."""
        return labels

    def count_steps(self, reader: Reader, slots: Array) -> int:
        return len(slots) * self.steps_per_draw

    def options(self) -> dict[str, Any]:
        """The fields of this view's message in replay.proto."""
        return dict(vars(self))

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        return cls(**options)

    def check_batch(self, drawn: Drawn, step: StepBytes) -> None:
        """In the learner, since each shard has checked only its own part."""
        size = len(drawn.keys) * self.cost(step) + drawn.decoded_bytes()
        limits.within("bytes in one batch", size, limits.MAX_BATCH_BYTES)

    def arrange(self, outputs: Outputs, order: Array | None) -> Outputs:
        """In the learner: new arrays with the draws in this order, from the shards' end to end.

        None keeps the order that they came in.
        """
        return {label: picked(rows, order) for label, rows in outputs.items()}

    def _check_numbers(self, **least: int) -> None:
        """Requires these options to be whole numbers, and the window to be within the limit."""
        for name, bound in least.items():
            value = limits.whole_number(name, getattr(self, name), bound, most=2**31 - 1)
            object.__setattr__(self, name, value)
        limits.within("the view's length", self.window.span, limits.MAX_VIEW_LENGTH)

    def _check_flag(self, name: str) -> None:
        value = getattr(self, name)
        if value not in (True, False):
            raise InvalidInputError(f"{name} must be True or False; got {value!r}")
        object.__setattr__(self, name, bool(value))
