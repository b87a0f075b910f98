"""A table's counters."""

import dataclasses
from dataclasses import dataclass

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
    """Steps that an episodic table could not keep because their episode had lost its start."""
    waiting: tuple[str, ...]
    """Who is waiting, and why."""


@dataclass(frozen=True, kw_only=True)
class ShardInfo(_Counters):
    index: int
    address: str
    up: bool
    """A shard that is down counts 0 for everything but `capacity`."""
    protocol: int = 1
    """The version of the protocol that the shard speaks."""


@dataclass(frozen=True, kw_only=True)
class TableInfo(_Counters):
    name: str
    kind: str
    shards: tuple[ShardInfo, ...]


_COUNTS = [field.name for field in dataclasses.fields(_Counters) if field.name != "waiting"]


def table_info(cluster: Cluster, table: str, deadline: Deadline) -> TableInfo:
    spec = cluster.table(table, deadline)
    replies = cluster.ask("Info", pb.InfoRequest(table=table), deadline)
    shards = []
    for shard in cluster.shards:
        reply = replies.get(shard.index) or pb.InfoResponse(capacity=spec.share(shard.index))
        shards.append(
            ShardInfo(
                index=shard.index,
                address=shard.address,
                up=shard.index in replies,
                protocol=max(reply.protocol, 1) if shard.index in replies else 0,
                waiting=tuple(reply.waiting),
                **{name: getattr(reply, name) for name in _COUNTS},
            )
        )
    return TableInfo(
        name=spec.name,
        kind=spec.kind,
        shards=tuple(shards),
        waiting=tuple(dict.fromkeys(line for shard in shards for line in shard.waiting)),
        **{name: sum(getattr(shard, name) for shard in shards) for name in _COUNTS},
    )
