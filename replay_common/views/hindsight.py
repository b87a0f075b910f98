"""How to relabel goals in hindsight."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from replay_common.errors import InvalidInputError
from replay_common.limits import real_number

Judge = Callable[[Any, Any, Any], Any]


def check_goals(strategy: object, achieved: object, desired: object) -> None:
    if strategy not in ("future", "final", "episode"):
        raise InvalidInputError(
            f"strategy must be 'future', 'final' or 'episode'; got {repr(strategy)[:100]}"
        )
    for name, path in ("achieved", achieved), ("desired", desired):
        if not isinstance(path, str) or not path:
            raise InvalidInputError(f"{name} must be a path inside an observation; got {path!r}")
    if achieved == desired:
        raise InvalidInputError("achieved and desired must be different paths")


@dataclass(frozen=True)
class Hindsight:
    """In `ratio` of a batch's rows, the desired goal becomes one that the episode achieved.

    `reward(achieved, desired, extras)` is called once for those rows, in the thread that asks for
    the batch, as `terminated` is. The two paths start inside an observation.
    """

    reward: Judge
    _: KW_ONLY
    strategy: Literal["future", "final", "episode"] = "future"
    ratio: float = 0.8
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"
    terminated: Judge | None = None

    def __post_init__(self) -> None:
        check_goals(self.strategy, self.achieved, self.desired)
        object.__setattr__(self, "ratio", real_number("ratio", self.ratio, 0, 1))
        _check_judge("reward", self.reward)
        if self.terminated is not None:
            _check_judge("terminated", self.terminated)


def _check_judge(name: str, judge: object) -> None:
    if not callable(judge):
        raise InvalidInputError(
            f"{name} must be a function of (achieved, desired, extras); got {judge!r}"
        )
