"""Transitions for hindsight. A shard adds a goal to each, and the learner relabels some."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_common.arrays import Array, as_array
from replay_common.drawn import Label, Outputs
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.nests import Branch, Nest, fields_of, flatten, pruned, unflatten
from replay_common.paths import check_paths, dotted, is_named
from replay_common.ragged import Ragged
from replay_common.schema import Schema
from replay_common.views.choice import Choice
from replay_common.views.hindsight import Hindsight, check_goals
from replay_common.views.transitions import Transitions
from replay_common.views.view import Reader, StepBytes, View, Window

_JUDGED = {"reward", "terminated", "discount"}  # what the user's functions decide
_ROUNDING = 1e-9  # so that 0.29 of 100 rows is 29


@dataclass(frozen=True)
class Goals(View):
    """What `Transitions(hindsight=...)` asks of shards."""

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
    def _plain(self) -> Transitions:
        return Transitions(1, self.gamma, self.frame_stack)

    @property
    def window(self) -> Window:
        return self._plain.window._replace(finished=True)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return "obs", "next_obs"

    @property
    def computed_names(self) -> tuple[str, ...]:
        return *self._plain.computed_names, "relabelled"

    def labels(self, schema: Schema) -> list[Label]:
        _goals(self, schema)  # which refuses paths that don't fit
        return super().labels(schema)

    def needs(self, labels: frozenset[Label], schema: Schema) -> frozenset[Label]:
        achieved = _goals(self, schema)[1]
        needed: set[Label] = {*labels, *(("goal", number) for number in achieved)}
        if any(name in _JUDGED for name, _ in labels):
            needed |= {("next_obs", number) for number in achieved}
            needed |= {("extras", number) for number in schema.numbers.get("extras", ())}
        return frozenset(needed)

    def cost(self, step: StepBytes) -> int:
        return self._plain.cost(step) + step.obs

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        earlier, later = reader.extent(slots)
        lowest: Any = {"future": 0, "final": later, "episode": -earlier}[self.strategy]
        steps = reader.seek(slots, reader.rng.integers(lowest, later + 1))
        reached = reader.ahead(steps, 1)[1]
        goals = reader.observations("goal", reached, _goals(self, reader.schema)[1])
        return self._plain.gather(reader, slots) | goals

    def relabel(
        self,
        hindsight: Hindsight,
        values: dict[Label, Any],
        choice: Choice,
        rng: np.random.Generator,
    ) -> None:
        schema, (nest, achieved, desired) = choice.schema, _goals(self, choice.schema)
        goals = [values.pop(("goal", number)) for number in achieved]
        size = len(goals[0])
        # By lot, since a mixture's tables take the rows in a regular pattern.
        marks = rng.permutation(size) < math.floor(hindsight.ratio * size + _ROUNDING)
        values["relabelled", None], rows = marks, np.flatnonzero(marks)
        wanted, goals = choice.labels or set(values), [goal[rows] for goal in goals]
        for number, goal in zip(desired, goals, strict=True):
            for label in {("obs", number), ("next_obs", number)} & wanted:
                values[label] = _replaced(values[label], rows, goal, self.frame_stack > 1)
        if len(rows) and any(name in _JUDGED for name, _ in wanted):
            newest = (rows, -1) if self.frame_stack > 1 else rows
            reached = unflatten(nest, (values["next_obs", n][newest] for n in achieved))
            arguments = reached, unflatten(nest, iter(goals)), _extras(values, schema, rows)
            self._judge(hindsight, arguments, values, schema, rows)
        for unwanted in values.keys() - wanted:
            del values[unwanted]

    def _judge(
        self,
        hindsight: Hindsight,
        arguments: tuple[Any, Any, Any],
        values: dict[Label, Any],
        schema: Schema,
        rows: Array,
    ) -> None:
        new: dict[Label, Array] = {}
        given = hindsight.reward(*arguments)
        try:
            rewards = flatten(schema.parts["reward"], given, rows.shape)
        except InvalidInputError as error:
            raise InvalidInputError(f"hindsight's reward function gave a wrong {error}") from None
        new |= {
            ("reward", n): each for n, each in zip(schema.numbers["reward"], rewards, strict=True)
        }
        if hindsight.terminated is not None:
            ended = as_array(hindsight.terminated(*arguments), "hindsight's terminated function")
            if ended.shape != rows.shape or not ((ended == 0) | (ended == 1)).all():
                raise InvalidInputError(
                    f"hindsight's terminated function must give a bool for each of {len(rows):,} "
                    f"rows; got {ended.dtype} of shape {ended.shape}"
                )
            new |= {("terminated", None): ended != 0, ("discount", None): self.gamma * (ended == 0)}
        for label in new.keys() & values.keys():
            values[label][rows] = new[label]


@functools.lru_cache(maxsize=64)
def _goals(view: Goals, schema: Schema) -> tuple[Nest, list[int], list[int]]:
    """How a goal is nested, and the numbers of its fields as achieved and as desired."""
    paths = {n: dotted(schema.fields[n].path).removeprefix("obs.") for n in schema.numbers["obs"]}
    found = []
    for option, path in ("achieved", view.achieved), ("desired", view.desired):
        check_paths(f"hindsight: {option}, inside an observation", [path], paths.values())
        found.append({each[len(path) :]: n for n, each in paths.items() if is_named(each, [path])})
    achieved, desired = (
        {end: _form(schema.fields[n]) for end, n in each.items()} for each in found
    )
    if achieved != desired:
        one, other = (", ".join(str(schema.fields[n]) for n in each.values()) for each in found)
        raise InvalidInputError(
            f"hindsight needs achieved and desired goals of one type and shape; "
            f"got {one} and {other}"
        )
    nest = pruned(schema.parts["obs"], (n in found[0].values() for n in paths))
    assert nest is not None
    while isinstance(nest, Branch) and len(dotted(nest.path)) < len(f"obs.{view.achieved}"):
        holders = [child for child in nest.children if any(fields_of(child))]
        if len(holders) > 1:  # the path is the start of several keys with dots
            break
        [nest] = holders
    return nest, list(found[0].values()), [found[1][end] for end in found[0]]


def _extras(values: dict[Label, Any], schema: Schema, rows: Array) -> Any:
    """In a mixture, only those that all the tables have."""
    labels = [("extras", number) for number in schema.numbers.get("extras", ())]
    nest = labels and pruned(schema.parts["extras"], (label in values for label in labels))
    return (
        unflatten(nest, (values[each][rows] for each in labels if each in values)) if nest else {}
    )


def _form(field: Field) -> tuple[object, ...]:
    """As a user gets it, so that a JPEG can stand in for a plain picture."""
    return field.dtype, field.shape, bool(field.row_bytes)


def _replaced(values: Any, rows: Array, goals: Any, stacked: bool) -> Any:
    if not isinstance(values, Ragged):
        values[rows] = goals[:, None] if stacked else goals
        return values
    count, lengths = values.lengths.size, np.append(values.lengths, goals.lengths)
    picks = np.arange(count).reshape(values.lengths.shape)
    both = Ragged.from_lengths(np.concatenate([values.values, goals.values]), lengths)
    return both[_replaced(picks, rows, count + np.arange(len(rows)), stacked)]
