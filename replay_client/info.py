"""A table's counters."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_common.wire import replay_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class _Counters:
    size: int
    capacity: int
    bytes: int
    episodes: int
    inserted: int
    sampled: int
    evicted: int
    stale_updates: int
    dropped: int
    """Steps that an episodic table could not keep because their episode had lost its start.

    Of a queue: groups that `keep` or `min_version` dropped.
    """
    waiting: tuple[str, ...]
    """Who is waiting, and why."""
    deleted: int = 0
    """Steps that an admin deleted, or rows of a queue. They don't count as evicted."""


@dataclass(frozen=True, kw_only=True)
class ShardInfo(_Counters):
    index: int
    address: str
    up: bool
    """A shard that is down counts 0 for everything but `capacity`."""
    protocol: int = 1
    """The version of the protocol that the shard speaks."""
    transport: str = "grpc"
    """How this client's steps and batches travel: "local", "grpc" or "inline"."""


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    ready: int
    leased: int
    """These two count groups."""
    oldest: float
    """Seconds since the first of those reached the stage."""
    oldest_lease: float
    """Seconds since the oldest lease was taken."""
    takes: int
    reason: str
    """How many takes are waiting, and why the first of them is."""


@dataclass(frozen=True, kw_only=True)
class TableInfo(_Counters):
    name: str
    kind: str
    shards: tuple[ShardInfo, ...]
    stages: dict[str, StageInfo] = field(default_factory=dict, hash=False)
    """In their order. Only a queue has stages, or any of the rest."""
    finished: int = 0
    """Groups that were acknowledged and kept at the last stage."""
    redelivered: int = 0
    """Leases of a group that were not its first at that stage."""
    ended: bool = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"stages": {}} | state)  # which a pickle from an earlier release lacks


_COUNTS = [each.name for each in dataclasses.fields(_Counters) if each.name != "waiting"]
_OF_A_STAGE = [each.name for each in dataclasses.fields(StageInfo)]


def table_info(cluster: Cluster, table: str, deadline: Deadline) -> TableInfo:
    spec = cluster.table(table, deadline)
    replies = cluster.ask("Info", pb.InfoRequest(table=table), deadline)
    for reply in replies.values():
        cluster.update_spec(reply.spec)
    spec, shards = cluster.tables[spec.name], []
    for shard in cluster.shards:
        reply = replies.get(shard.index) or pb.InfoResponse(capacity=spec.share(shard.index))
        shards.append(
            ShardInfo(
                index=shard.index,
                address=shard.address,
                up=shard.index in replies,
                transport=shard.connection.transport,
                protocol=max(reply.protocol, 1) if shard.index in replies else 0,
                waiting=tuple(reply.waiting),
                **{name: getattr(reply, name) for name in _COUNTS},
            )
        )
    queue = replies.get(spec.holders[0]) or pb.InfoResponse()
    stages = queue.stages or [pb.Stage(name=name) for name in spec.stages]
    return TableInfo(
        stages={s.name: StageInfo(**{n: getattr(s, n) for n in _OF_A_STAGE}) for s in stages},
        finished=queue.finished,
        redelivered=queue.redelivered,
        ended=queue.ended,
        name=spec.name,
        kind=spec.kind,
        shards=tuple(shards),
        waiting=tuple(dict.fromkeys(line for shard in shards for line in shard.waiting)),
        **{name: sum(getattr(shard, name) for shard in shards) for name in _COUNTS},
    )
