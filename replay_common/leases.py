"""What a worker asks of a queue: a take, and then an ack. replay.proto explains their fields."""

import numbers
from dataclasses import dataclass

from replay_common import limits
from replay_common.arrays import Array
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
    if min_version is None or (isinstance(min_version, numbers.Integral) and min_version < 0):
        min_version = 0  # `step - 2` starts below 0
    oldest = limits.whole_number("min_version", min_version, 0, MAX_VERSION)
    return Take(number, most, least, oldest, paths)


def check_sizes(sizes: Array, keep: Array | None) -> None:
    """Of the groups that take the place of a lease's."""
    if not (sizes if keep is None else sizes[keep]).all():
        raise InvalidInputError(
            "sizes: a group needs at least one row. To drop a group, give keep= too, with False "
            "for it"
        )
