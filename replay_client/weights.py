"""Publishing weights to a few shards, and fetching the newest."""

import functools
import itertools
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import off_main_thread
from replay_client.session.shard import Shard, log
from replay_client.transport.connection import NoAnswerError
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.nests import Nest, fields_of, flatten, infer, unflatten
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import read_header, size_of, write_pieces

_COPIES = 3  # how many shards get the weights


@dataclass(frozen=True)
class _Fetched:
    version: int
    nest: Nest
    data: Array

    def copy(self) -> Any:
        arrays, start = [], 0
        for field in fields_of(self.nest):
            data = self.data[start : start + field.row_bytes].copy()
            arrays.append(field.decode(data, ()))
            start += field.row_bytes
        return unflatten(self.nest, iter(arrays))


_fetched: weakref.WeakKeyDictionary[Cluster, _Fetched] = weakref.WeakKeyDictionary()


def publish(cluster: Cluster, weights: Any, deadline: Deadline) -> int:
    nest = infer(weights, "weights", most=limits.MAX_WEIGHTS_FIELDS)
    size_of(nest)
    arrays = flatten(nest, weights)
    return off_main_thread(lambda: _upload(cluster, nest, arrays, deadline), deadline)


def _upload(cluster: Cluster, nest: Nest, arrays: list[Array], deadline: Deadline) -> int:
    holders: set[int] = set()
    versions = _versions(cluster, deadline)
    # The time in microseconds keeps versions rising when the shards have forgotten theirs.
    version = max(max(versions.values()) + 1, time.time_ns() // 1000)

    def pieces() -> Iterator[bytes]:
        # An interrupted caller may overwrite its arrays. Shards refuse weights that stop short.
        whole = write_pieces(version, nest, arrays)
        return itertools.takewhile(lambda _: not deadline.abandoned, whole)

    while wanted := [index for index in versions if index not in holders][: _COPIES - len(holders)]:
        calls = {n: cluster.shards[n].connection.upload("Publish", pieces()) for n in wanted}
        for index, call in calls.items():
            if (reply := cluster.shards[index].reply(call)) is None:
                del versions[index]
                continue
            holders.add(index)
            if reply.warning:
                log.warning("%s", reply.warning)
        if not versions:
            deadline.check_silent(cluster.shards)
            versions = _versions(cluster, deadline)
    return version


def fetch(cluster: Cluster, newer_than: int, deadline: Deadline) -> tuple[int, Any]:
    while True:
        versions = _versions(cluster, deadline)
        known, newest = _fetched.get(cluster), max(versions.values())
        if newest > max(newer_than, known.version if known else 0):
            holders = [index for index, version in versions.items() if version == newest]
            # The clock spreads actors over the holders, and leaves seeded generators alone.
            shard = cluster.shards[holders[time.monotonic_ns() // 1000 % len(holders)]]
            if (known := off_main_thread(functools.partial(_download, shard), deadline)) is None:
                deadline.check(f"{shard} went down while it sent the weights", answer_due=True)
                continue
            _fetched[cluster] = known
        if known and known.version > newer_than:
            return known.version, known.copy()
        reason = f"no weights above version {newer_than} have been published"
        request = pb.AwaitWeightsRequest(newer_than=newer_than)
        cluster.wait_for_any(
            "AwaitWeights",
            dict.fromkeys(versions, request),
            reason if newer_than else "no weights have been published",
            deadline,
        )


def _versions(cluster: Cluster, deadline: Deadline) -> dict[int, int]:
    replies = cluster.ask("AwaitWeights", pb.AwaitWeightsRequest(), deadline)
    return {index: reply.version for index, reply in sorted(replies.items())}


def _download(shard: Shard) -> _Fetched | None:
    try:
        fetched, done = None, 0
        for piece in shard.connection.download("FetchWeights", pb.FetchWeightsRequest()):
            if fetched is None:
                version, nest, size = read_header(piece.header)
                fetched = _Fetched(version, nest, np.empty(size, np.uint8))
            data = np.frombuffer(piece.data, np.uint8)
            fetched.data[done : done + len(data)] = data
            done += len(data)
    except NoAnswerError as error:
        shard.mark_down(str(error))
        return None
    if fetched is not None and done != len(fetched.data):
        raise ReplayError(f"{shard} sent {done:,} of the weights' {len(fetched.data):,} bytes")
    return fetched
