"""A table's settings, and the rules that follow from them for clients and shards alike."""

import difflib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from replay_client import limits
from replay_client.data.arrays import Array, as_array
from replay_client.data.chunks import MIN_ROW_BYTES
from replay_client.data.schema import Field, Schema
from replay_client.errors import InvalidInputError
from replay_client.views import Episodes, Sequences, Transitions, View, span

T = TypeVar("T")

# Between these, no sum of masses overflows and no probability rounds to zero.
MIN_MASS, MAX_MASS = 1e-100, 1e190
_ADDRESS_BYTES = 16  # to find one frame of a window, however small the frame is


@dataclass(frozen=True)
class Shortfall:
    """Why a draw must wait."""

    reason: str
    lacks_data: bool


@dataclass(frozen=True)
class TableSpec:
    name: str
    kind: str
    capacity: int
    min_size: int
    alpha: float
    epsilon: float
    samples_per_insert: float  # 0 if the table holds no ratio
    tolerance: float
    compression: str
    shards: int

    def share(self, shard: int) -> int:
        return self.capacity // self.shards + (shard < self.capacity % self.shards)

    def chunked(self, field: Field) -> bool:
        """Never a reward, which shards have to add up."""
        large = field.row_bytes >= MIN_ROW_BYTES
        return large and self.compression == "auto" and not field.is_reward

    @functools.cached_property
    def max_priority(self) -> float:
        exponent = np.log10(MAX_MASS) / max(self.alpha, 1e-9)
        return float(10**exponent if exponent < 308 else np.finfo(np.float64).max)

    def magnitudes(self, priorities: Any, count: int | None, of: str) -> Array:
        """The absolute values of `count` priorities, or of a scalar, checked, as a new array."""
        given = as_array(priorities, "priorities")
        if given.dtype.kind == "c":
            raise InvalidInputError(f"priorities must be real numbers; got {given.dtype}")
        if count is None and given.size != 1:
            raise InvalidInputError(f"priority: expected one number, got shape {given.shape}")
        if count is not None and given.shape not in ((count,), (count, 1)):
            raise InvalidInputError(
                f"expected one priority for each of {count:,} {of}, got shape {given.shape}"
            )
        values: Array = np.abs(given.astype(np.float64).reshape(-1))
        if values.size and not values.max() <= self.max_priority:
            position = int(np.argmin(values <= self.max_priority))
            bound = f", at most {self.max_priority:.3g}" if np.isfinite(values[position]) else ""
            raise InvalidInputError(
                f"the priority at position {position} is {given.flat[position]}: "
                f"priorities must be finite{bound}"
            )
        return values

    def check_schema(self, schema: Schema) -> None:
        if self.kind == "episodic" and not schema.episodic:
            raise InvalidInputError(
                f"table {self.name!r} is episodic and takes no plain items: "
                f"use actor.writer or actor.insert_episode"
            )

    def check_draw(self, view: object, count: int, distinct: bool) -> None:
        """Refuses a draw that no data could ever meet."""
        if view is not None and not isinstance(view, View):
            raise InvalidInputError(
                f"view must be Transitions(...), Sequences(...) or Episodes(...); got {view!r}"
            )
        if span(view) > self.share(0):
            raise InvalidInputError(
                f"{view} spans {span(view):,} steps of one episode, but a shard of table "
                f"{self.name!r} has a capacity of {self.share(0):,}: shorten it, or raise capacity"
            )
        limits.within("steps in one batch", count * span(view), limits.MAX_BATCH_STEPS)
        if distinct and self.kind == "prioritized":
            raise InvalidInputError(
                f"table {self.name!r} is prioritized and refuses replace=False, "
                f"under which its probabilities would not hold"
            )
        if distinct and count > self.capacity:
            raise InvalidInputError(
                f"table {self.name!r} has a capacity of {self.capacity:,}, "
                f"too few for {count:,} draws with replace=False"
            )

    def resolve(self, view: View | None, schema: Schema) -> View | None:
        """The view that a request means. None stands for plain items."""
        if schema.episodic:
            return view or (Episodes() if self.kind == "episodic" else Transitions())
        if view is not None:
            raise InvalidInputError(
                f"table {self.name!r} holds plain items, which have no {type(view).__name__} "
                f"view: draw with no view, or write episodes with actor.writer"
            )
        return None

    def lead(self, inserted: int, sampled: int) -> float:
        """By how many drawn steps the inserts are ahead of the ratio."""
        return (inserted - self.min_size) * self.samples_per_insert - sampled

    def shortfall(self, size: int, mass: float, needed: int, lead: float) -> Shortfall | None:
        """Why a draw of `needed` distinct steps, or of any if that is 0, can't be met yet."""
        has = f"table {self.name!r} has {size:,} steps"
        if size < self.min_size:
            note = " (only finished episodes count)" if self.kind == "episodic" else ""
            return Shortfall(f"{has}, needs {self.min_size:,}{note}", lacks_data=True)
        if mass <= 0:
            return Shortfall(f"{has}, of which this view can draw none yet", lacks_data=True)
        if mass < needed:
            reason = f"{has}, {mass:,.0f} drawable, and needs {needed:,} for replace=False"
            return Shortfall(reason, lacks_data=True)
        if self.samples_per_insert and lead < -self.tolerance:
            missing = int(np.ceil((-lead - self.tolerance) / self.samples_per_insert))
            return Shortfall(
                f"table {self.name!r} needs {missing:,} more inserts: draws are {-lead:,.0f} "
                f"steps ahead of {self.ratio}",
                lacks_data=False,
            )
        return None

    def why_inserts_wait(self, lead: float) -> str:
        missing = int(np.ceil(lead - self.tolerance))
        return f"inserts wait until learners draw {missing:,} more steps, to hold {self.ratio}"

    def too_long(self, length: int, limit: str) -> str:
        return (
            f"an episode of {length:,} steps or more is too large for episodic table "
            f"{self.name!r}, where each shard has {limit}"
        )

    @property
    def ratio(self) -> str:
        return f"samples_per_insert={self.samples_per_insert:g} (tolerance {self.tolerance:,g})"


def draw_bytes(view: View | None, schema: Schema, packed_by: TableSpec | None = None) -> int:
    """About how much memory one draw takes to make; for whole episodes, one of their steps.

    With `packed_by`, a field in that table's chunks counts only as the references to them.
    """
    sizes = [8 if packed_by and packed_by.chunked(f) else f.row_bytes for f in schema.fields]
    obs_bytes, rest = sum(sizes[: schema.obs_fields]), sum(sizes[schema.obs_fields :])
    match view:
        case Transitions():
            rewards = sum(schema.fields[n].row_bytes for n in schema.numbers["reward"])
            links = (view.n_step + 1) * view.frame_stack * _ADDRESS_BYTES
            return 2 * view.frame_stack * obs_bytes + rest + (view.n_step - 1) * rewards + links
        case Sequences():
            steps = view.past + view.length
            return (steps + 1) * view.frame_stack * (obs_bytes + _ADDRESS_BYTES) + steps * rest
    return obs_bytes + rest


def table_named(name: object, tables: Mapping[str, T]) -> T:
    if isinstance(name, str) and name in tables:
        return tables[name]
    shown = repr(name)[: limits.MAX_NAME_LENGTH]
    known = ", ".join(map(repr, tables))[:2000]
    nearest = difflib.get_close_matches(shown.strip("'"), tables, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise InvalidInputError(f"there is no table {shown}; the server has {known}.{hint}")
