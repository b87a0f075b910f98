"""Deleted steps are in no view, page or count."""

import numpy as np
import pytest

from replay_client import (
    Episodes,
    LeaseLostError,
    Offsets,
    Sequences,
    Streams,
    Transitions,
)
from tests.admin.test_tables import counters, fill
from tests.support import KINDS, episode, keys_and_chances, write_episode
from tests.support.command import output
from tests.support.shards import play, stored_items, stored_runs

VIEWS = [
    Transitions(),
    Transitions(n_step=3, frame_stack=2),
    Sequences(3, pad=True),
    Episodes(),
    Streams(12),
    Offsets({"obs": [-1, 0, 2]}),
]


def key_of(learner, table, obs):
    batch = learner.sample(table, 2000, view=Transitions())
    return batch.keys[batch.data["obs"] == obs][:1]


@pytest.mark.table(capacity=9, alpha=1, epsilon=0)
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_items_are_deleted(admin, table, server, actor, learner, kind):
    fill(actor, table, range(9))
    keys, _ = keys_and_chances(learner, table, 9)
    assert admin.delete(table, [*keys[[0, 4, 8, 4]], -1, 12345]) == 3
    assert admin.delete(table, keys[:1]) == admin.delete(table, []) == 0
    learner.update_priorities(table, keys[[4]], [1000])

    assert keys_and_chances(learner, table, 6)[1] == pytest.approx([1 / 6] * 6)
    assert stored_items(server.addresses, table) == [1, 2, 3, 5, 6, 7]
    assert learner.last(table) == 7
    expected = {"size": 6, "inserted": 9, "deleted": 3, "stale_updates": 1, "sampled": 4000}
    assert counters(admin, table) == expected

    fill(actor, table, range(9, 18))  # which use the same slots
    assert keys_and_chances(learner, table, 9)[1] == pytest.approx([1 / 9] * 9)
    assert admin.info(table).evicted == 6


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_takes_its_episode_out_of_every_view(admin, table, server, actor, learner, kind):
    writer = actor.writer(table, num_envs=6, autoreset="disabled")
    writer.reset(firsts := np.arange(100, 700, 100))
    for step in range(5):
        ended = np.full(6, step == 4)
        writer.step(-firsts - step, firsts + step + 1, np.zeros(6), ended, ~ended & False)
    actor.flush()
    for view in VIEWS:  # so that their indexes are there already
        learner.sample(table, 1, view=view)
    assert admin.delete(table, np.append(*(key_of(learner, table, n) for n in (203, 600)))) == 10

    for view in VIEWS:
        obs = learner.sample(table, 400, view=view).data["obs"]
        assert set((obs[obs > 0] // 100).tolist()) == {1, 3, 4, 5}, view
    assert learner.sample(table, 50, view=Transitions()).probabilities == pytest.approx(1 / 20)
    assert [run.obs[0] for run in stored_runs(server.addresses, table)] == [100, 300, 400, 500]
    assert (admin.info(table).size, admin.info(table).episodes) == (20, 4)


def test_the_rest_of_an_open_episode_is_deleted_as_it_comes(admin, table, actor, learner):
    writer = actor.writer(table)
    write_episode(writer, 100, 3, ending=None)
    actor.flush()
    assert admin.delete(table, key_of(learner, table, 101)) == 3
    play(writer, 103, 105, terminated=True)
    write_episode(writer, 200, 2)
    actor.flush()
    assert set(learner.sample(table, 100).data["obs"].tolist()) == {200, 201}
    assert admin.info(table).deleted == 5


@pytest.mark.layouts(3)
def test_the_tools_leave_out_what_was_cleared_or_deleted(
    admin, table, server, actor, learner, tmp_path
):
    for first in range(0, 1200, 100):
        actor.insert_episode(table, episode(first, 4))
        if first == 500:
            actor.flush()
            admin.clear(table)
    actor.flush()
    admin.delete(table, np.append(*(key_of(learner, table, n) for n in (600, 1100))))
    assert "16" in output("peek", table, "--address", server.address)
    report = output("export", table, tmp_path / "left.npz", "--address", server.address)
    assert "4 episodes (16 steps)" in report and "evicted" not in report


@pytest.mark.table(kind="queue")
def test_a_queue_loses_a_group_that_is_ready_or_leased(admin, table, actor, learner):
    for first in 0, 10, 20, 30:
        actor.insert_group(table, np.arange(first, first + 2))
    with learner.take(table, 4) as everything:
        keys = everything.keys
        everything.release()
    lease = learner.take(table, 2)
    assert admin.delete(table, keys[[1, 2]]) == 4
    with pytest.raises(LeaseLostError):
        lease.ack()
    assert learner.take(table, 2).data.tolist() == [0, 1, 30, 31]
    assert admin.info(table).deleted == 4
