"""What shards draw for hindsight: transitions, each with a goal that its episode achieved."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from replay_common.arrays import Array
from replay_common.drawn import Label, Outputs
from replay_common.errors import InvalidInputError
from replay_common.nests import Branch, Nest, fields_of, pruned
from replay_common.paths import check_paths, dotted, is_named
from replay_common.schema import Schema
from replay_common.views.hindsight import check_goals
from replay_common.views.transitions import Transitions
from replay_common.views.view import Reader, StepBytes, View, Window

JUDGED = {"reward", "terminated", "discount"}  # the outputs that the user's functions decide


class Goal(NamedTuple):
    """The achieved or the desired goal, as a part of an observation."""

    nest: Nest
    numbers: dict[str, int]  # of its fields, by their paths inside the goal


@dataclass(frozen=True)
class Goals(View):
    """Adds the output "goal", with which `relabelling.py` completes a batch in the learner."""

    name = "goals"

    gamma: float
    frame_stack: int
    strategy: str
    achieved: str
    desired: str

    def __post_init__(self) -> None:
        check_goals(self.strategy, self.achieved, self.desired)
        self._check_numbers(frame_stack=1)

    @functools.cached_property
    def _transitions(self) -> Transitions:
        return Transitions(1, self.gamma, self.frame_stack)

    @property
    def window(self) -> Window:
        return self._transitions.window._replace(finished=True)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return self._transitions.observation_names

    @property
    def computed_names(self) -> tuple[str, ...]:
        return *self._transitions.computed_names, "relabelled"

    def labels(self, schema: Schema) -> list[Label]:
        find_goals(self, schema)  # so that a shard refuses bad paths before it draws
        return super().labels(schema)

    def needs(self, labels: frozenset[Label], schema: Schema) -> frozenset[Label]:
        achieved, desired = (goal.numbers.values() for goal in find_goals(self, schema))
        is_judged = any(name in JUDGED for name, _ in labels)
        needed = {*labels, ("terminated", None)}  # That shows the batch's size.
        if is_judged or any(number in desired for _, number in labels):
            needed |= {("goal", number) for number in achieved}
        if is_judged:
            needed |= {("next_obs", number) for number in achieved}
            needed |= {("extras", number) for number in schema.numbers.get("extras", ())}
        return frozenset(needed)

    def cost(self, step: StepBytes) -> int:
        return self._transitions.cost(step) + step.obs

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        earlier, later = reader.extent(slots)
        first: Any = {"future": 0, "final": later, "episode": -earlier}[self.strategy]
        picked = reader.seek(slots, reader.rng.integers(first, later + 1))
        reached = reader.ahead(picked, 1)[1]
        achieved, _ = find_goals(self, reader.schema)
        goals = reader.observations("goal", reached, achieved.numbers.values())
        return self._transitions.gather(reader, slots) | goals

    def __str__(self) -> str:
        return "Transitions(hindsight=...)"  # as the user wrote it


@functools.lru_cache(maxsize=64)
def find_goals(view: Goals, schema: Schema) -> tuple[Goal, Goal]:
    """The achieved and the desired one. Refuses them unless one can stand in for the other."""
    goals = _goal("achieved", view.achieved, schema), _goal("desired", view.desired, schema)
    if _forms(goals[0], schema) != _forms(goals[1], schema):
        achieved, desired = (", ".join(map(str, fields_of(goal.nest))) for goal in goals)
        raise InvalidInputError(
            f"hindsight needs achieved and desired goals of one type and shape; "
            f"got {achieved} and {desired}"
        )
    return goals


def _goal(option: str, path: str, schema: Schema) -> Goal:
    paths = [dotted(field.path).partition(".")[2] for field in fields_of(schema.parts["obs"])]
    if not any(paths):
        raise InvalidInputError(
            "hindsight needs observations that are dicts, with an achieved and a desired goal"
        )
    check_paths(f"hindsight: {option}, inside an observation", [path], paths)
    numbers = {each.removeprefix(path): n for n, each in enumerate(paths) if is_named(each, [path])}
    nest = pruned(schema.parts["obs"], (is_named(each, [path]) for each in paths))
    assert nest is not None
    while isinstance(nest, Branch) and not is_named(dotted(nest.path), [f"obs.{path}"]):
        holders = [child for child in nest.children if any(fields_of(child))]
        if len(holders) > 1:  # as "goal" names the keys "goal.x" and "goal.y"
            break
        [nest] = holders
    return Goal(nest, numbers)


def _forms(goal: Goal, schema: Schema) -> dict[str, object]:
    """Its fields as a user gets them, so that a JPEG can stand in for a plain picture."""
    fields = {path: schema.fields[number] for path, number in goal.numbers.items()}
    return {path: (each.dtype, each.shape, each.row_bytes) for path, each in fields.items()}
