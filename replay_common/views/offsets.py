"""Each field at its own distances from the drawn step."""

import functools
import numbers
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from replay_common import limits
from replay_common.arrays import Array
from replay_common.drawn import Label, Outputs
from replay_common.errors import InvalidInputError
from replay_common.paths import check_paths, dotted, is_named
from replay_common.schema import Schema
from replay_common.views.stacks import timeline
from replay_common.views.view import ADDRESS_BYTES, Reader, StepBytes, View, Window

_FLAGS = ("terminated", "truncated")

Distances = int | tuple[int, ...]


@dataclass(frozen=True, init=False, repr=False)
class Offsets(View):
    """Only the fields that the paths name, as in `{"obs.cam": [-1, 0], "action": range(16)}`.

    A list adds an axis after the batch's, and a number doesn't. Outside the episode the nearest
    real value is repeated, and `data["mask"][path]` is false.
    """

    name = "offsets"
    picks_fields = True

    paths: tuple[tuple[str, Distances], ...]

    def __init__(self, paths: Mapping[str, int | Iterable[int]]) -> None:
        if not isinstance(paths, Mapping) or not paths:
            raise InvalidInputError(
                f"Offsets takes a dict of paths, such as {{'obs': [-1, 0], 'action': range(16)}}; "
                f"got {repr(paths)[:200]}"
            )
        limits.within("paths in Offsets", len(paths), limits.MAX_FIELDS)
        object.__setattr__(self, "paths", tuple(map(_checked, paths, paths.values())))
        self._check_numbers()

    @functools.cached_property
    def window(self) -> Window:
        # An observation arrives with the step before it, and all else with its own.
        ahead = (int(np.max(each)) + (not _is_obs(path)) for path, each in self.paths)
        back = (-int(np.min(each)) for _, each in self.paths)
        return Window(back=max(0, *back), ahead=max(1, *ahead))

    def labels(self, schema: Schema) -> list[Label]:
        named = _named(self, schema)
        masks: list[Label] = [(f"mask.{path}", None) for path in named]
        return [label for labels in named.values() for label in labels] + masks

    def copies(self, path: str) -> int:
        return int(np.size(dict(self.paths)[self._longest(path) or ""]))

    def cost(self, step: StepBytes) -> int:
        addresses = self.window.span + sum(np.size(each) for _, each in self.paths)
        return step.obs + step.rest + int(addresses) * ADDRESS_BYTES

    def gather(self, reader: Reader, slots: Array) -> Outputs:
        back = self.window.back
        line = timeline(reader, reader.ahead(slots, self.window.ahead), back)
        earlier, later = reader.extent(slots)
        drawn = np.arange(len(slots)) * line.shape[1] + back  # each draw's place in the flat line
        outputs: Outputs = {}
        named = _named(self, reader.schema)
        for path, offsets in self.paths:
            wanted = np.asarray(offsets)[..., None]  # [offsets, batch], or without the first axis
            nearest = np.minimum(np.maximum(wanted, -earlier), later + _is_obs(path))
            outputs[f"mask.{path}", None] = (nearest == wanted).T
            places, part = (drawn + nearest).T, path.partition(".")[0]
            if path in _FLAGS:
                outputs[path, None] = reader.flags(line.take(places + 1))[path, None]
            else:
                read = reader.observations if _is_obs(path) else reader.rows
                fields = [number for _, number in named[path] if number is not None]
                outputs |= read(part, line.take(places), fields)
        return outputs

    def _longest(self, field: str) -> str | None:
        """Of the paths that name this field."""
        naming = [path for path, _ in self.paths if is_named(field, [path])]
        return max(naming, key=len, default=None)

    def options(self) -> dict[str, Any]:
        return {
            "paths": [
                {"path": path, "offsets": np.ravel(each).tolist(), "single": isinstance(each, int)}
                for path, each in self.paths
            ]
        }

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        paths = {}
        for each in options["paths"]:
            is_number = each.single and len(each.offsets) == 1
            paths[each.path] = each.offsets[0] if is_number else each.offsets
        return cls(paths)

    def __repr__(self) -> str:
        return f"Offsets({dict(self.paths)})"


@functools.lru_cache(maxsize=64)
def _named(view: Offsets, schema: Schema) -> dict[str, list[Label]]:
    """The outputs that each path brings."""
    labels: dict[Label, str] = {
        (part, number): dotted(schema.fields[number].path)
        for part, numbers in schema.numbers.items()
        for number in numbers
    }
    labels |= {(flag, None): flag for flag in _FLAGS}
    named: dict[str, list[Label]] = {path: [] for path, _ in view.paths}
    check_paths("Offsets", named, labels.values())
    for label, field in labels.items():
        if path := view._longest(field):
            named[path].append(label)
    return named


def _is_obs(path: str) -> bool:
    return path.partition(".")[0] == "obs"


def _checked(path: object, given: Any) -> tuple[str, Distances]:
    if not isinstance(path, str) or not path:
        raise InvalidInputError(f"Offsets: a path is text, such as 'obs.cam'; got {path!r}")
    listed = isinstance(given, Iterable) and not isinstance(given, bytes | Mapping | Set)
    listed = listed and getattr(given, "ndim", 1) != 0
    offsets = list(islice(given, limits.MAX_VIEW_LENGTH + 1)) if listed else [given]
    limits.within(f"Offsets: offsets of {path!r}", len(offsets), limits.MAX_VIEW_LENGTH)
    if not offsets or any(
        isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in offsets
    ):
        raise InvalidInputError(
            f"Offsets: {path!r} needs a whole number of steps, or a list of one or more; "
            f"got {repr(given)[:200]}"
        )
    limits.within("the view's length", max(map(abs, offsets)), limits.MAX_VIEW_LENGTH)
    return str(path), tuple(map(int, offsets)) if listed else int(offsets[0])
