"""What a worker asks of a queue: a take, and then an ack. replay.proto explains their fields."""

from dataclasses import dataclass

from replay_common import limits
from replay_common.arrays import Array, as_array
from replay_common.errors import InvalidInputError
from replay_common.groups import Groups
from replay_common.settings import TableSpec
from replay_common.views.choice import Paths

MAX_VERSION = 2**63 - 1


@dataclass(frozen=True)
class Take:
    stage: int
    groups: int
    at_least: int
    min_version: int = 0
    fields: Paths = ()


@dataclass(frozen=True)
class Ack:
    lease: int
    keys: Array
    data: Groups | None = None
    replace: bool = False
    version: int | None = None
    keep: Array | None = None


def checked_take(
    spec: TableSpec,
    stage: object,
    groups: object,
    at_least: object,
    min_version: object,
    paths: Paths,
) -> Take:
    """Refuses a take that could never be filled, whatever the queue held."""
    number = spec.stage_number(stage)
    most = limits.whole_number("groups", groups, 1, limits.MAX_REQUEST_STEPS)
    if at_least is None:
        least = most if number == len(spec.stages) - 1 else 1
    elif (least := limits.whole_number("at_least", at_least, 1)) > most:
        raise InvalidInputError(f"at_least={least:,} is more than the {most:,} groups to take")
    for setting, bound in ("max_started", spec.max_started), ("capacity", spec.capacity):
        if 0 < bound < least:
            raise InvalidInputError(
                f"a take of at least {least:,} groups can never be filled, since queue "
                f"{spec.name!r} has {setting}={bound:,}: take fewer, lower at_least, or raise that"
            )
    # `step - 2` starts below 0.
    oldest = 0 if min_version is None else checked_version("min_version", min_version, -MAX_VERSION)
    return Take(number, most, least, max(oldest, 0), paths)


def checked_version(name: str, value: object, least: int = 0) -> int:
    """A step that was published with the weights comes back as an array without axes."""
    if getattr(value, "shape", None) == ():
        value = as_array(value, name).item()
    return limits.whole_number(name, value, least, MAX_VERSION)


def check_sizes(sizes: Array, keep: Array | None) -> None:
    """Of the groups that take the place of a lease's."""
    if not (sizes if keep is None else sizes[keep]).all():
        raise InvalidInputError(
            "sizes: a group needs at least one row. To drop a group, give keep= too, with False "
            "for it"
        )
