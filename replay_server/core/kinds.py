"""The parts that each kind of table is made of. Its schema decides its store."""

from replay_server.core.intake.direct import Direct
from replay_server.core.intake.intake import Intake
from replay_server.core.intake.whole_episodes import WholeEpisodes
from replay_server.core.select.prioritized import Prioritized
from replay_server.core.select.selector import Selector
from replay_server.core.select.uniform import Uniform

# `Prioritized` needs each request's steps stored at once, as `Direct` does.
PARTS: dict[str, tuple[type[Intake], type[Selector]]] = {
    "uniform": (Direct, Uniform),
    "prioritized": (Direct, Prioritized),
    "episodic": (WholeEpisodes, Uniform),
}


def can_become(kind: str, other: str) -> bool:
    """A selector can be replaced under stored steps, but an intake can't."""
    return kind == other or ({kind, other} <= PARTS.keys() and PARTS[kind][0] is PARTS[other][0])
