"""The learner's half of hindsight: some rows get the goals that shards drew, and new rewards."""

import copy
import math
from typing import Any, cast

import numpy as np

from replay_common.arrays import Array, as_array
from replay_common.drawn import Values
from replay_common.errors import InvalidInputError
from replay_common.nests import flatten, pruned, unflatten
from replay_common.ragged import Ragged
from replay_common.schema import Schema
from replay_common.views.choice import Choice, only
from replay_common.views.goals import JUDGED, Goals, find_goals
from replay_common.views.hindsight import Hindsight, Judge

_ROUNDING = 1e-9  # so that 0.29 of 100 rows is 29


def relabel(
    hindsight: Hindsight, values: Values, choice: Choice, rng: np.random.Generator
) -> Values:
    """A `Completion`. `Goals.needs` says which values it can count on."""
    view, schema = cast(Goals, choice.view), choice.schema
    achieved, desired = find_goals(view, schema)
    size, stacked = len(values["terminated", None]), view.frame_stack > 1
    # By lot, since a mixture's tables take the rows in a regular pattern.
    marks = rng.permutation(size) < math.floor(hindsight.ratio * size + _ROUNDING)
    values["relabelled", None], rows = marks, np.flatnonzero(marks)
    goals = {
        path: values.pop(("goal", number))[rows]
        for path, number in achieved.numbers.items()
        if ("goal", number) in values
    }
    data = dict(only(values, choice.labels))
    for path, number in desired.numbers.items():
        for label in data.keys() & {("obs", number), ("next_obs", number)}:
            data[label] = _replaced(data[label], rows, goals[path], stacked)
    if len(rows) and any(name in JUDGED for name, _ in data):
        last_frames = (rows, -1) if stacked else rows

        def call(judge: Judge) -> Any:
            """Each function gets copies, which it may change."""
            reached = (values["next_obs", n][last_frames] for n in achieved.numbers.values())
            wanted = (copy.deepcopy(goals[path]) for path in desired.numbers)
            arguments = unflatten(achieved.nest, reached), unflatten(desired.nest, wanted)
            try:
                return judge(*arguments, _extras(values, schema, rows))
            except StopIteration as error:  # which would quietly end a loop over batches
                raise RuntimeError("a function of hindsight raised StopIteration") from error

        new = _rewards(call(hindsight.reward), schema, len(rows))
        if hindsight.terminated is not None:
            new |= _endings(call(hindsight.terminated), view.gamma, len(rows))
        for label in new.keys() & data.keys():
            data[label][rows] = new[label]
    return data


def _replaced(values: Any, rows: Array, goals: Any, stacked: bool) -> Any:
    """With these goals in these rows, in every frame if they are `stacked`."""
    if not isinstance(values, Ragged):
        values[rows] = goals[:, None] if stacked else goals
        return values
    # A Ragged can't be assigned to, so put the goals after its rows, and pick from them all.
    count, lengths = values.lengths.size, np.append(values.lengths, goals.lengths)
    both = Ragged.from_lengths(np.concatenate([values.values, goals.values]), lengths)
    picks = np.arange(count).reshape(values.lengths.shape)
    return both[_replaced(picks, rows, count + np.arange(len(rows)), stacked)]


def _extras(values: Values, schema: Schema, rows: Array) -> Any:
    """In a mixture, only those that all the tables have."""
    labels = [("extras", number) for number in schema.numbers.get("extras", ())]
    if not (present := [values[label][rows] for label in labels if label in values]):
        return {}
    nest = pruned(schema.parts["extras"], (label in values for label in labels))
    assert nest is not None
    return unflatten(nest, iter(present))


def _rewards(given: Any, schema: Schema, count: int) -> Values:
    try:
        rewards = flatten(schema.parts["reward"], given, (count,))
    except InvalidInputError as error:
        raise InvalidInputError(f"hindsight's reward function gave a wrong {error}") from None
    return {("reward", n): each for n, each in zip(schema.numbers["reward"], rewards, strict=True)}


def _endings(given: Any, gamma: float, count: int) -> Values:
    ended = as_array(given, "hindsight's terminated function")
    if ended.shape != (count,) or not ((ended == 0) | (ended == 1)).all():
        raise InvalidInputError(
            f"hindsight's terminated function must give a bool for each of {count:,} rows; "
            f"got {ended.dtype} of shape {ended.shape}"
        )
    return {("terminated", None): ended != 0, ("discount", None): gamma * (ended == 0)}
