"""A table's newest item."""

from typing import Any

from replay_client.drawing.assemble import nested
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_common.draws import step_view
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.draws import read_drawn


def newest(cluster: Cluster, table: str, deadline: Deadline) -> Any:
    cluster.table(table, deadline)
    reason = f"table {table!r} has 0 steps, needs 1"
    while True:
        replies = cluster.ask("Last", pb.LastRequest(table=table), deadline)
        if found := [reply for reply in replies.values() if reply.HasField("drawn")]:
            break
        requests = {
            index: pb.WaitRequest(
                table=table, version=reply.version, lacks_data=True, reason=reason
            )
            for index, reply in replies.items()
        }
        cluster.wait_for_any("Wait", requests, reason, deadline)
    # One actor's requests reach the shards in any order, so among them its own count decides.
    writer = max(found, key=lambda reply: reply.time).writer
    last = max((r for r in found if r.writer == writer), key=lambda r: (r.tally, r.time))
    drawn = read_drawn(last.drawn)
    return nested(drawn, step_view(drawn.schema), batches=None)[0]
