"""The rules for a take: how many groups it gets now, or why it must wait."""

import math

from replay_common.errors import InvalidInputError, QueueEndedError
from replay_common.leases import Take
from replay_server.core.queue.queue import Queue


def offer(queue: Queue, take: Take, is_full: bool) -> int:
    """0 if the take must wait. It raises if no wait would help.

    `is_full` says that an insert is waiting for room.
    """
    stage, title = queue.stages[take.stage], queue.spec.stage_title(take.stage)
    if _no_more_can_come(queue, take) and not len(stage):  # a leased group may yet come back
        raise QueueEndedError(f"the input has ended, and {title} has no more groups")
    available = min(len(stage.ready), _may_start(queue, take), take.groups)
    if available >= _needed(queue, take):
        return int(available)
    if is_full and len(stage.ready) == sum(map(len, queue.stages)):
        raise InvalidInputError(
            f"a take of at least {take.at_least:,} groups can never be filled, since {title} is "
            f"full with {len(stage.ready):,}: they have {queue.size:,} rows and {queue.bytes:,} "
            f"bytes, where capacity is {queue.spec.capacity:,} and max_bytes {queue.max_bytes:,}. "
            f"Take fewer, lower at_least, or raise those"
        )
    return 0


def why_waiting(queue: Queue, take: Take) -> str:
    spec, stage, needed = queue.spec, queue.stages[take.stage], _needed(queue, take)
    if len(stage.ready) >= needed:
        reason = (
            f"{queue.started:,} groups are started, and {needed:,} more would pass "
            f"max_started={spec.max_started:,}"
        )
    elif _no_more_can_come(queue, take):
        return (
            f"the input has ended, but {spec.stage_title(take.stage)} has groups leased "
            f"({stage.leased:,}), which may yet come back"
        )
    else:
        ready = "1 group is" if len(stage.ready) == 1 else f"{len(stage.ready):,} groups are"
        reason = f"{ready} ready, and a take needs {needed:,}"
    others = [
        f"{name!r} has {len(each.ready):,} ready and {each.leased:,} leased"
        for name, each in zip(spec.stages, queue.stages, strict=True)
        if len(each) and each is not stage
    ]
    leased = [f"{stage.leased:,} are leased"] if stage.leased else []
    return "; ".join([f"at {spec.stage_title(take.stage)}, {reason}", *leased, *others])


def _no_more_can_come(queue: Queue, take: Take) -> bool:
    return queue.ended and not any(map(len, queue.stages[: take.stage]))


def _needed(queue: Queue, take: Take) -> int:
    if _no_more_can_come(queue, take):
        return max(min(take.at_least, len(queue.stages[take.stage].ready)), 1)
    return take.at_least


def _may_start(queue: Queue, take: Take) -> float:
    if take.stage or not queue.spec.max_started:
        return math.inf
    return queue.spec.max_started - queue.started
