"""The view that docs/internals.md adds works against the core."""

import numpy as np

from replay_client.drawing.assemble import Round, assemble
from replay_common.steps import RUN, TERMINATED
from replay_common.views.choice import choose
from tests.server.core import columns, twin
from tests.support import ROOT, assert_identical, python_blocks, run_blocks


def data_of(drawn, choice):
    [batch] = assemble(Round([drawn], None, choice, 1), None)
    return batch.finish(0).data


def test_the_example_view_gives_a_later_observation_of_the_same_episode():
    view = run_blocks(python_blocks(ROOT / "docs" / "internals.md", "Adding a view"))["Lookahead"](
        3
    )
    width = twin.LARGE
    table = columns.table_shard(columns.table_spec("uniform", 100), columns.episode_schema(width))
    # Observations 0 to 5 are of an episode that ended, and 6 to 10 of one that goes on.
    runs = np.array([(0, 0, 0, 5, TERMINATED), (0, 1, 0, 4, 0)], RUN)
    parts = columns.values(np.arange(11), np.delete(np.arange(10), 5), width)
    columns.insert_steps(table, table.store.take_in(columns.packed_steps(table, parts, 9, runs)))

    index = table.indexes.get(view.window)
    while not index.ready:
        index.scan_slice()
    drawn, _ = table.draw(table.drawable(index), view, 200, distinct=False)
    data = data_of(drawn, choose(view, table.schema, ()))
    ids = data["obs"]["id"]
    goals = np.where(ids < 5, np.minimum(ids + 3, 5), ids + 3)
    assert set(ids) == {0, 1, 2, 3, 4, 6, 7}
    assert_identical(data["goal"], twin.observation(goals, width))
    assert_identical(data["action"], twin.action(ids))
    np.testing.assert_array_equal(data["distance"], goals - ids)

    choice = choose(view, table.schema, ("goal.id", "distance"))
    drawn, _ = table.draw(table.drawable(index), view, 5, distinct=False, labels=choice.gathered)
    data = data_of(drawn, choice)
    assert (data.keys(), data["goal"].keys()) == ({"goal", "distance"}, {"id"})
