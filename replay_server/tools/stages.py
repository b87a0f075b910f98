"""A queue's stages as `info` and `top` show them, and the one that holds the others up."""

from collections.abc import Iterator, Mapping, Sequence

from replay_client import ShardInfo, StageInfo, TableInfo
from replay_common.wire import replay_pb2 as pb
from replay_server.tools.wording import counted, duration

Stages = Mapping[str, StageInfo | pb.Stage]  # in their order
STAGE_FIGURES = ("ready", "leased", "oldest", "oldest lease", "waiting takes")


def stage_rows(queue: str, stages: Stages) -> Iterator[list[str]]:
    """The queue, the stage, and `STAGE_FIGURES`."""
    for name, stage in stages.items():
        oldest = duration(stage.oldest) if stage.ready or stage.leased else "-"
        lease = duration(stage.oldest_lease) if stage.leased else "-"
        yield [
            queue,
            name,
            f"{stage.ready:,}",
            f"{stage.leased:,}",
            oldest,
            lease,
            f"{stage.takes:,}",
        ]


def holdup(queue: str, stages: Stages, reasons: Sequence[str]) -> str:
    """What those who wait are waiting for. `reasons` are the shard's."""

    def title(name: str) -> str:
        return f"queue {queue!r}" if len(stages) == 1 else f"stage {name!r} of queue {queue!r}"

    # From the last, since a stage that stops makes groups pile up in the stages before it too.
    piles = [
        (name, each) for name, each in [*stages.items()][::-1] if each.ready and not each.takes
    ]
    for name, stage in piles:
        if not stage.leased:
            return (
                f"Nobody is taking from {title(name)}: it has {counted(stage.ready, 'group')} "
                f"ready, the oldest for {duration(stage.oldest)}."
            )
    leased = [(name, each) for name, each in stages.items() if each.leased]
    if leased:
        name, stage = piles[0] if piles else max(leased, key=lambda each: each[1].oldest_lease)
        return (
            f"Workers at {title(name)} are the bottleneck: they have held a lease for "
            f"{duration(stage.oldest_lease)}, with {counted(stage.leased, 'group')} leased and "
            f"{stage.ready:,} ready."
        )
    # There is a reason for each stage where takes wait, and one more if inserts do.
    is_full = len(reasons) > sum(stage.takes > 0 for stage in stages.values())
    # By now, takes wait wherever groups are ready. At the first stage, only the shard knows why.
    if is_full or "more would pass max_started" in next(iter(stages.values())).reason:
        return (
            f"Queue {queue!r} is stuck: nothing is leased, and no waiting take can be filled. "
            f"Lower at_least, or raise {'capacity or max_bytes' if is_full else 'max_started'}."
        )
    return f"Queue {queue!r} waits for input: insert more, or call end_input."


def home_of(queue: TableInfo) -> ShardInfo:
    """The one shard that holds it."""
    return next(shard for shard in queue.shards if shard.capacity)


def down(queue: str, shard: int) -> str:
    return f"Queue {queue!r} lives on shard {shard}, which is down."
