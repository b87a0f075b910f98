"""A shard's table of plain items."""

import numpy as np
import pytest

from replay_common.nests import infer
from replay_common.schema import Schema
from replay_common.views.items import Items
from replay_common.views.view import Window
from tests.server.core import twin
from tests.server.core.columns import insert_steps, nested, packed_steps, table_shard, table_spec
from tests.support import assert_identical


def item_table(kind, capacity, width):
    schema = Schema({"item": infer(twin.observation(1, width), "item")})
    return table_shard(table_spec(kind, capacity), schema)


def insert(table, count, width, priorities=None):
    """An item's id is its position."""
    items = twin.observation(table.ring.head + np.arange(count), width)
    packed = packed_steps(table, {"item": items}, count, priorities=priorities)
    insert_steps(table, table.store.take_in(packed))


@pytest.mark.parametrize("width", [twin.SMALL, 1000, twin.LARGE])
def test_the_newest_items_outlive_wrapping_trimming_and_releasing_pages(width):
    rng, table = np.random.default_rng(0), item_table("uniform", 700, width)
    for count in rng.choice([1, 9, 130, 700, 1600], 60).tolist():
        size = min(len(table.ring) + count, 700)
        insert(table, count, width)
        assert len(table.ring) == size
        limit = int(table.bytes * rng.choice([1, 0.95, 0.5]))
        table.trim(limit)
        assert table.bytes <= limit or len(table.ring) == 1
        drawn, _ = table.draw(
            table.drawable(table.indexes.get(Window())), Items(), len(table.ring), distinct=True
        )
        positions = table.keys.positions(drawn.keys)
        assert sorted(positions) == list(range(table.ring.tail, table.ring.head))
        assert_identical(nested(drawn)["item"], twin.observation(positions, width))
    table.evict_to(table.ring.head)
    assert table.bytes == 0


def test_the_top_of_the_random_range_draws_a_live_item_with_its_own_probability():
    class Top:
        def permutation(self, slots):
            return slots

        def random(self, count):
            return np.full(count, np.nextafter(1, 0))

    table, priorities = item_table("prioritized", 100, twin.SMALL), np.array([0.1, 1e12, 0.3])
    table._rng = Top()
    insert(table, 3, twin.SMALL, priorities)
    drawn, _ = table.draw(table.drawable(table.indexes.get(Window())), Items(), 1, distinct=False)
    masses = (priorities + table.spec.epsilon) ** table.spec.alpha
    assert nested(drawn)["item"]["id"] == [2]
    assert drawn.probabilities == pytest.approx([masses[2] / masses.sum()], rel=1e-12)
