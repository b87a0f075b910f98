"""Makes the tables of a mixture look like its first, whatever order their fields are in."""

import functools
from typing import NamedTuple

from replay_common.drawn import Drawn
from replay_common.errors import InvalidInputError
from replay_common.fields import Field
from replay_common.schema import Schema
from replay_common.views.choice import Choice


class Renumbering(NamedTuple):
    schema: Schema  # the first table's
    numbers: dict[int, int]  # from one table's to the first's, of the fields that all tables share

    def apply(self, part: Drawn) -> Drawn:
        """As if it came from the first table. A field that is not shared is left out."""
        numbers = self.numbers
        outputs = {
            (name, None if number is None else numbers[number]): rows
            for (name, number), rows in part.outputs.items()
            if number is None or number in numbers
        }
        chunks = {numbers[n]: each for n, each in part.chunks.items() if n in numbers}
        return Drawn(self.schema, outputs, chunks, part.keys, part.probabilities)


@functools.lru_cache(maxsize=64)
def renumberings(names: tuple[str, ...], choices: tuple[Choice, ...]) -> list[Renumbering]:
    """One for each table. Refuses tables whose draws could not share a batch."""
    for name, choice in zip(names[1:], choices[1:], strict=True):
        _check_agreement(names[0], choices[0], name, choice)
    first = choices[0].schema
    matches = [_matches(first, choice.schema) for choice in choices]
    shared = set(matches[0]).intersection(*matches)
    return [Renumbering(first, {match[n]: n for n in shared}) for match in matches]


def _matches(first: Schema, other: Schema) -> dict[int, int]:
    """From the number of a field in `first` to the number of its like in `other`."""
    by_path = {field.path: number for number, field in enumerate(other.fields)}
    return {
        number: by_path[field.path]
        for number, field in enumerate(first.fields)
        if field.path in by_path and field.is_like(other.fields[by_path[field.path]])
    }


def _check_agreement(name: str, choice: Choice, other_name: str, other: Choice) -> None:
    if choice.view != other.view:
        raise InvalidInputError(
            f"table {name!r} would be drawn as {choice.view} and table {other_name!r} as "
            f"{other.view}: a mixture needs one view for all, or plain items in all"
        )
    ours, theirs = _needed_fields(choice), _needed_fields(other)
    for path in ours | theirs:
        if path not in ours or path not in theirs or not ours[path].is_like(theirs[path]):
            raise InvalidInputError(
                f"the tables of a mixture must agree on the fields that are drawn, but "
                f"{name!r} has {ours.get(path, f'no {path}')} and {other_name!r} has "
                f"{theirs.get(path, f'no {path}')}: choose others with fields="
            )


def _needed_fields(choice: Choice) -> dict[str, Field]:
    """By their paths: the batch's own, and any that the view needs to make those.

    Hindsight also brings the extras for the user's functions, but can do without them.
    """
    labels = [label for labels in choice.leaves.values() for label in labels]
    labels += [label for label in choice.gathered or () if label[0] != "extras"]
    fields = (choice.schema.fields[number] for _, number in labels if number is not None)
    return {field.path: field for field in fields}
