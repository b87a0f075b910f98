"""What a shard tells of a queue."""

import dataclasses
import math
import time

from replay_common.wire import replay_pb2 as pb
from replay_common.wire.schemas import write_spec
from replay_common.wire.versions import PROTOCOL
from replay_server.shard.served_queue import ServedQueue


def queue_info(served: ServedQueue) -> pb.InfoResponse:
    queue = served.queue
    return pb.InfoResponse(
        **dataclasses.asdict(queue.counters),
        size=queue.size,
        bytes=queue.bytes,
        capacity=served.spec.share(queue.shard),
        waiting=served.reasons(),
        protocol=PROTOCOL,
        stages=[_stage(served, number) for number in range(len(queue.stages))],
        ended=queue.ended,
        spec=write_spec(served.spec),
    )


def queue_stats(served: ServedQueue) -> pb.TableStats:
    return pb.TableStats(
        name=served.spec.name,
        info=queue_info(served),
        max_bytes=served.queue.max_bytes,
        actors=pb.Waiters(count=served.actors.count, seconds=served.actors.seconds),
        learners=pb.Waiters(count=served.takers.count, seconds=served.takers.seconds),
    )


def _stage(served: ServedQueue, number: int) -> pb.Stage:
    stage, now = served.queue.stages[number], time.time()
    leases = [lease for lease in served.queue.leases.values() if lease.stage == number]
    arrival = min([stage.ready.first_arrival, *(lease.first_arrival for lease in leases)])
    takes, reason = served.waiting_at(number)
    return pb.Stage(
        name=served.spec.stages[number],
        ready=len(stage.ready),
        leased=stage.leased,
        oldest=max(now - arrival, 0),
        oldest_lease=max(now - min((lease.taken for lease in leases), default=math.inf), 0),
        takes=takes,
        reason=reason,
    )
