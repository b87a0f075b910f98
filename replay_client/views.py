"""Views: the shapes in which stored episodes can be drawn, chosen for each request."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from replay_client.errors import InvalidInputError
from replay_client.limits import MAX_VIEW_LENGTH, real_number, whole_number, within


@dataclass(frozen=True)
class Transitions:
    """A step with its discounted reward over up to `n_step` steps, and what follows them."""

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1

    def __post_init__(self) -> None:
        _settle(self, n_step=1, frame_stack=1)
        object.__setattr__(self, "gamma", real_number("gamma", self.gamma, 0, 1))
        within("the view's length", span(self), MAX_VIEW_LENGTH)


@dataclass(frozen=True)
class Sequences:
    """`past` steps before a drawn step, and `length` steps from it on.

    With `pad`, zeros fill what lies outside the episode. Without it only windows that fit are
    drawn, which makes endings rare: so there is no default.
    """

    length: int
    _: KW_ONLY
    pad: bool
    past: int = 0
    period: int = 1
    frame_stack: int = 1
    extras: Literal["all", "first"] = "all"

    def __post_init__(self) -> None:
        _settle(self, length=1, past=0, period=1, frame_stack=1)
        _settle_flag(self, "pad")
        if self.extras not in ("all", "first"):
            raise InvalidInputError(f"extras must be 'all' or 'first'; got {self.extras!r}")
        within("the view's length", span(self), MAX_VIEW_LENGTH)


@dataclass(frozen=True)
class Episodes:
    """Whole, finished episodes: padded to the batch's longest, or `packed` end to end."""

    packed: bool = False

    def __post_init__(self) -> None:
        _settle_flag(self, "packed")


View = Transitions | Sequences | Episodes


def span(view: View | None) -> int:
    """How many stored steps one draw reads; for whole episodes, at least."""
    match view:
        case Transitions():
            return view.frame_stack - 1 + view.n_step
        case Sequences():
            return view.frame_stack - 1 + view.past + view.length
    return 1


def _settle(view: View, **least: int) -> None:
    for name, bound in least.items():
        value = whole_number(name, getattr(view, name), bound, most=2**31 - 1)
        object.__setattr__(view, name, value)


def _settle_flag(view: View, name: str) -> None:
    value = getattr(view, name)
    if value not in (True, False):
        raise InvalidInputError(f"{name} must be True or False; got {value!r}")
    object.__setattr__(view, name, bool(value))
