"""What every view says about itself, and what it may ask of a shard."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from replay_common import limits
from replay_common.arrays import Array, picked
from replay_common.drawn import Drawn, Label, Outputs, Values
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema

ADDRESS_BYTES = 16  # the memory that it takes to find one frame, however small the frame is


class Window(NamedTuple):
    """The steps that must be held around a drawn step. Views with equal windows share an index."""

    back: int = 0  # earlier steps, as far as the episode has them
    ahead: int = 1  # steps from the drawn one on
    inside: bool = False  # all `ahead` steps must exist; otherwise the episode's end will do
    earliest: int = 0  # the lowest step number that may be drawn
    period: int = 1  # the step's number must be a multiple of this
    whole: bool = False  # only the first steps of finished episodes, all equally likely
    finished: bool = False  # only the steps of finished episodes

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

    @property
    def schema(self) -> Schema: ...

    @property
    def rng(self) -> np.random.Generator: ...

    def ahead(self, slots: Array, steps: int) -> Array:
        """[steps + 1, slots]: the slots themselves, then the addresses that follow each."""

    def behind(self, slots: Array, steps: int) -> Array:
        """The same, going back in time."""

    def follow(self, slots: Array, counts: Array) -> Array:
        """So many addresses from each slot on, the slot's own first, end to end."""

    def seek(self, slots: Array, distances: Array) -> Array:
        """The slots so many steps later, or earlier. Those steps must be held."""

    def extent(self, slots: Array) -> tuple[Array, Array]:
        """How many steps of each slot's episode are held before it, and how many after it."""

    def episode_starts(self, count: int, length: int) -> Array | None:
        """First slots of episodes, picked evenly from those that have ended or have `length` steps.

        None if there is no such episode.
        """

    def rows(self, part: str, addresses: Array, numbers: Iterable[int] | None = None) -> Outputs:
        """The fields of "action", "reward", "extras" or "item", under that name: these, or all."""

    def observations(
        self, name: str, addresses: Array, numbers: Iterable[int] | None = None
    ) -> Outputs:
        """The fields of the observations, under this name."""

    def keys(self, addresses: Array) -> Array:
        """-1 for an address that is no slot."""

    def flags(self, addresses: Array) -> Outputs:
        """Whether the episode "terminated" or was "truncated" on reaching each observation."""

    def episode_lengths(self, slots: Array) -> Array: ...

    def whole_episodes(self, firsts: Array) -> Array:
        """The slots of the finished episodes that have these first slots, end to end."""


# Called as `(values, choice, rng=)` in the thread that asks for a batch. From the values of all
# that was gathered, which it may change, it makes those that the user asked for.
Completion = Callable[..., Values]


class View(abc.ABC):
    """A view is a frozen dataclass of its options, which it checks in `__post_init__`."""

    name: ClassVar[str]  # of its module, and of its field in replay.proto
    length_varies: ClassVar[bool] = False  # only `count_steps` can tell how large a draw is
    picks_fields: ClassVar[bool] = False  # it overrides `labels`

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

    @property
    def is_in_version_1(self) -> bool:
        """Of the protocol. A shard that speaks that would draw some other view in its place."""
        return False

    def split(self) -> tuple["View", Completion | None]:
        """What shards draw for this view, and what the learner then does to each batch."""
        return self, None

    def labels(self, schema: Schema) -> list[Label]:
        """All that a batch's data has without `fields=`."""
        parts = {part: part for part in schema.parts} | dict.fromkeys(self.observation_names, "obs")
        stored: list[Label] = [(name, n) for name in parts for n in schema.numbers[parts[name]]]
        return stored + [(name, None) for name in self.computed_names]

    def copies(self, path: str) -> int:
        """By which `cost`'s figures multiply this field's bytes."""
        return 1

    def needs(self, labels: frozenset[Label], schema: Schema) -> frozenset[Label]:
        """The outputs of `gather` from which the learner makes these."""
        return labels

    def count_steps(self, reader: Reader, slots: Array) -> int:
        return len(slots) * self.steps_per_draw

    def options(self) -> dict[str, Any]:
        """The fields of this view's message in replay.proto."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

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
