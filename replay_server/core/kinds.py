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
