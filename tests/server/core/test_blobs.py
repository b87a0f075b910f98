"""A column keeps each value once, and tells values apart by more than their digests."""

import numpy as np

from replay_common.arrays import as_objects
from replay_common.schema import Schema
from replay_common.variable_fields import BytesField
from tests.server.core.columns import insert_steps, packed_steps, table_shard, table_spec


def test_values_with_one_digest_stay_apart(monkeypatch):
    monkeypatch.setattr("replay_server.core.store.columns.xxh3_64_intdigest", len)
    table = table_shard(table_spec("uniform", 5), Schema({"item": BytesField("item")}))
    rng, written = np.random.default_rng(0), []
    for count in rng.integers(1, 8, 60).tolist():
        values = rng.choice(as_objects([b"", b"a", b"b", b"c", b"aa", b"ab"]), count)
        insert_steps(table, table.store.take_in(packed_steps(table, {"item": values}, count)))
        written += values.tolist()
        held = table.store.hand_out(table.store.read(table.evicted, table.inserted))
        assert held.unpack(table.schema).columns[0][:, 0].tolist() == written[-5:]
    table.evict_to(table.inserted)
    assert table.bytes == 0
