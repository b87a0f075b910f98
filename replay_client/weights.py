"""Publishing weights to a few shards, and fetching the newest."""

import functools
import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_client.fetched import Fetched
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_client.session.interrupts import off_main_thread
from replay_client.session.shard import Shard, log
from replay_client.ties import find_ties
from replay_client.transport.connection import NoAnswerError
from replay_common import limits
from replay_common.arrays import Array
from replay_common.errors import ReplayError
from replay_common.nests import Nest, infer, leaves
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.weights import Header, check_nest, read_header, write_header, write_pieces

_COPIES = 3  # how many shards get the weights
_TIES_SINCE = 2  # a version of the protocol

_fetched: weakref.WeakKeyDictionary[Cluster, Fetched] = weakref.WeakKeyDictionary()


def publish(cluster: Cluster, weights: Any, deadline: Deadline) -> int:
    nest = infer(weights, "weights", most=limits.MAX_WEIGHTS_FIELDS)
    check_nest(nest)
    given = list(leaves(nest, weights))
    ties = find_ties(given)
    arrays: list[Array] = []
    for leaf, (field, value) in enumerate(given):
        arrays.append(arrays[ties[leaf]] if leaf in ties else field.conform(value))
    return off_main_thread(lambda: _upload(cluster, nest, ties, arrays, deadline), deadline)


def _upload(
    cluster: Cluster, nest: Nest, ties: dict[int, int], arrays: list[Array], deadline: Deadline
) -> int:
    holders: set[int] = set()
    replies = _ask_versions(cluster, deadline)
    # The time in microseconds keeps versions rising when the shards have forgotten theirs.
    version = max(max(reply.version for reply in replies.values()) + 1, time.time_ns() // 1000)

    def pieces(index: int) -> Iterator[bytes]:
        header = Header(version, nest, ties if replies[index].protocol >= _TIES_SINCE else {})
        sent = (np.ascontiguousarray(arrays[leaf]) for leaf in header.spans())
        data = (array.reshape(-1).view(np.uint8).data for array in sent)
        # An interrupted caller may overwrite its arrays. Shards refuse weights that stop short.
        whole = write_pieces(write_header(header), data)
        return itertools.takewhile(lambda _: not deadline.abandoned, whole)

    while wanted := [index for index in replies if index not in holders][: _COPIES - len(holders)]:
        calls = {n: cluster.shards[n].connection.upload("Publish", pieces(n)) for n in wanted}
        for index, call in calls.items():
            if (reply := cluster.shards[index].reply(call)) is None:
                del replies[index]
                continue
            holders.add(index)
            if reply.warning:
                log.warning("%s", reply.warning)
        if not replies:
            deadline.check_silent(cluster.shards)
            replies = _ask_versions(cluster, deadline)
    return version


def fetch(cluster: Cluster, newer_than: int, deadline: Deadline) -> tuple[int, Any]:
    while True:
        versions = {n: reply.version for n, reply in _ask_versions(cluster, deadline).items()}
        known, newest = _fetched.get(cluster), max(versions.values())
        if newest > max(newer_than, known.header.version if known else 0):
            holders = [index for index, version in versions.items() if version == newest]
            # The clock spreads actors over the holders, and leaves seeded generators alone.
            shard = cluster.shards[holders[time.monotonic_ns() // 1000 % len(holders)]]
            if (known := off_main_thread(functools.partial(_download, shard), deadline)) is None:
                deadline.check(f"{shard} went down while it sent the weights", answer_due=True)
                continue
            _fetched[cluster] = known
        if known and known.header.version > newer_than:
            return known.header.version, known.copy()
        above = f" above version {newer_than}" if newer_than else ""
        reason = f"no weights{above} have been published"
        deadline.check(reason)  # a poll ends here, having started no wait
        request = pb.AwaitWeightsRequest(newer_than=newer_than)
        cluster.wait_for_any("AwaitWeights", [(n, request) for n in versions], reason, deadline)


def _ask_versions(cluster: Cluster, deadline: Deadline) -> dict[int, pb.AwaitWeightsResponse]:
    return dict(sorted(cluster.ask("AwaitWeights", pb.AwaitWeightsRequest(), deadline).items()))


def _download(shard: Shard) -> Fetched | None:
    fetched = None
    try:
        for piece in shard.connection.download("FetchWeights", pb.FetchWeightsRequest()):
            fetched = fetched or Fetched(read_header(piece.header))
            fetched.append(piece.data)
    except NoAnswerError as error:
        shard.mark_down(str(error))
        return None
    if fetched is not None and fetched.received != (size := fetched.header.size):
        raise ReplayError(f"{shard} sent {fetched.received:,} of the weights' {size:,} bytes")
    return fetched
