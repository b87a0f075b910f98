"""The kinds of table. Code reads a kind's traits, and never compares its name."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["uniform", "prioritized", "episodic", "queue"]


@dataclass(frozen=True, kw_only=True)
class Traits:
    prioritized: bool = False  # priorities decide the chances
    whole_episodes: bool = False  # episodes are taken in and evicted whole, and there are no items
    queue: bool = False  # groups are leased and acknowledged, and nothing is drawn or evicted


TRAITS: dict[str, Traits] = {
    "uniform": Traits(),
    "prioritized": Traits(prioritized=True),
    "episodic": Traits(whole_episodes=True),
    "queue": Traits(queue=True),
}
