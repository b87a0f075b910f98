"""A table's newest item."""

from typing import Any

from replay_client.drawing.assemble import only_draw
from replay_client.session.cluster import Cluster
from replay_client.session.deadline import Deadline
from replay_common.draws import Shortfall, step_view
from replay_common.views.choice import choose
from replay_common.wire import replay_pb2 as pb
from replay_common.wire.drawn import read_drawn


def last_item(cluster: Cluster, table: str, deadline: Deadline) -> Any:
    cluster.table(table, deadline)
    empty = Shortfall(f"table {table!r} has 0 steps, needs 1", lacks_data=True)
    while True:
        replies = cluster.ask("Last", pb.LastRequest(table=table), deadline)
        if found := [reply for reply in replies.values() if reply.HasField("drawn")]:
            break
        versions = {index: reply.version for index, reply in replies.items()}
        cluster.wait_for_change({table: versions}, empty, deadline)
    # A sender's requests reach the shards in any order, so its own count says which step is last.
    sender = max(found, key=lambda reply: reply.time).writer
    last = max((r for r in found if r.writer == sender), key=lambda r: (r.tally, r.time))
    drawn = read_drawn(last.drawn)
    return only_draw(drawn, choose(step_view(drawn.schema), drawn.schema, ()))
