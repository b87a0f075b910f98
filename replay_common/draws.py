"""The rules for a draw, which a learner applies to the cluster and a shard to itself."""

from dataclasses import dataclass

from replay_common import limits
from replay_common.errors import InvalidInputError
from replay_common.schema import Schema
from replay_common.settings import TableSpec
from replay_common.views.episodes import Episodes
from replay_common.views.items import Items
from replay_common.views.transitions import Transitions
from replay_common.views.view import View

NONE_DRAWABLE = "of which this view can draw none yet"
_ITEMS, _TRANSITIONS, _EPISODES = Items(), Transitions(), Episodes()


@dataclass(frozen=True)
class Shortfall:
    """Why a draw must wait."""

    reason: str
    lacks_data: bool  # or else it waits for the ratio


def check_draw(spec: TableSpec, view: object, count: int, distinct: bool, newest: int) -> None:
    """Refuses a draw that no data could ever meet."""
    if view is not None and not isinstance(view, View):
        raise InvalidInputError(
            f"view must be one such as Transitions(...), Sequences(...) or Offsets(...); "
            f"got {view!r}"
        )
    span = 1 if view is None else view.window.span
    if span > spec.share(0):
        raise InvalidInputError(
            f"{view} spans {span:,} steps of one episode, but a shard of table "
            f"{spec.name!r} has a capacity of {spec.share(0):,}: shorten it, or raise capacity"
        )
    limits.within("steps in one batch", count * span, limits.MAX_BATCH_STEPS)
    if distinct and spec.traits.prioritized:
        raise InvalidInputError(
            f"table {spec.name!r} is prioritized and refuses replace=False, "
            f"under which its probabilities would not hold"
        )
    if distinct and 0 < newest < count:
        raise InvalidInputError(
            f"newest={newest:,} is too few for {count:,} draws with replace=False"
        )
    if newest and view and view.window.inside and spec.share(0, newest) < view.window.ahead:
        raise InvalidInputError(
            f"{view} needs {view.window.ahead:,} steps from the drawn one on, but a shard's share "
            f"of newest={newest:,} is {spec.share(0, newest):,}: raise that"
        )
    if distinct and count > spec.capacity:
        raise InvalidInputError(
            f"table {spec.name!r} has a capacity of {spec.capacity:,}, "
            f"too few for {count:,} draws with replace=False"
        )


def resolve_view(spec: TableSpec, view: View | None, schema: Schema) -> View:
    """The view that a request means, where None asks for the table's default."""
    if schema.episodic:
        return view or (_EPISODES if spec.traits.whole_episodes else _TRANSITIONS)
    if view is not None:
        raise InvalidInputError(
            f"table {spec.name!r} holds plain items, which can't be drawn as {view}: "
            f"draw with no view, or write episodes with actor.writer"
        )
    return _ITEMS


def step_view(schema: Schema) -> View:
    """The view of one step by itself."""
    return _TRANSITIONS if schema.episodic else _ITEMS


def shortfall(
    spec: TableSpec, size: int, mass: float, needed: int, lead: float
) -> Shortfall | None:
    """Why a draw of `needed` distinct steps, or of any if that is 0, can't be met yet."""
    if size >= spec.min_size and mass > 0 and mass >= needed:
        why = spec.ratio.why_draws_wait(lead)
        return Shortfall(f"table {spec.name!r} {why}", lacks_data=False) if why else None
    has = f"table {spec.name!r} has {size:,} steps"
    if size < spec.min_size:
        note = " (only finished episodes count)" if spec.traits.whole_episodes else ""
        return Shortfall(f"{has}, needs {spec.min_size:,}{note}", lacks_data=True)
    if mass <= 0:
        return Shortfall(f"{has}, {NONE_DRAWABLE}", lacks_data=True)
    reason = f"{has}, {mass:,.0f} drawable, and needs {needed:,} for replace=False"
    return Shortfall(reason, lacks_data=True)
