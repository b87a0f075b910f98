"""Mixtures and write-back, under one learner, while shards go down and come back changed."""

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError, Learner, Streams
from replay_server import Table
from tests.contract.views.plain import insert
from tests.support import PATIENCE, assert_identical, episode, eventually, raises_naming
from tests.support.shards import Shards


@pytest.mark.slow
def test_a_mixture_stays_exact_while_a_shard_is_down_and_its_updates_wait(tmp_path):
    shares = {"demos": 0.25, "online": 0.75}
    with (
        Shards([Table(name, mutable=["action"]) for name in shares], 2, tmp_path) as shards,
        Actor(shards.addresses) as actor,
        Learner(shards.addresses, seed=0) as learner,
    ):
        for name, first in ("demos", 0), ("online", 100):
            insert(actor, name, episode(first, 4), episode(first + 10, 4))
        before = learner.sample(shares, 800, view=Streams(3))
        shards.kill(1)
        learner.update(before.tables, before.data["keys"], {"action": before.data["obs"] * 7})

        batch = learner.sample(shares, 40, view=Streams(3), newest=4, timeout=PATIENCE)
        is_demo = batch.data["obs"][:, 0] < 100
        assert (is_demo.sum(), set(batch.tables[is_demo])) == (10, {"demos"})
        assert set(batch.data["obs"][:, 0] % 10) == {2, 3}  # the one shard's share of the newest
        np.testing.assert_allclose(batch.probabilities, np.where(is_demo, 0.25, 0.75) / 2)

        shards.start(1)
        learner.flush()
        eventually(lambda: len(set(learner.sample(shares, 800).data["obs"])) == 16)
        data = learner.sample(shares, 800).data
        assert_identical(data["action"], data["obs"] * 7)


def test_a_learner_follows_tables_that_restart_with_other_fields_and_settings():
    def fill(**items):
        with Actor(shards.addresses) as actor:
            for name, item in items.items():
                actor.insert(name, item)

    def can_update(keys):
        try:
            writer.update("b", keys, {"x": [9]})
        except InvalidInputError:  # until its stream has opened again
            return False
        return True

    shares = {"a": 1, "b": 1}
    with (
        Shards([Table("a"), Table("b", mutable=["y"])], 1) as shards,
        Learner(shards.addresses) as learner,
        Learner(shards.addresses) as writer,
    ):
        fill(a={"x": 1, "y": 2}, b={"x": 3, "y": 4, "z": 5})
        writer.update("b", learner.sample("b", 1).keys, {"y": [0]})
        writer.flush()
        with raises_naming(InvalidInputError, "no item['z']"):
            learner.sample(shares, 2)
        assert learner.sample(shares, 2, fields=["y"]).data["y"].tolist() == [2, 0]

        shards.set_tables([Table("a"), Table("b", mutable=["x", "y"])])
        shards.restart(0)
        fill(a={"x": 1, "y": 2}, b={"y": 4, "x": 3})
        batch = learner.sample(shares, 2, fields=["y"], timeout=PATIENCE)
        assert batch.data["y"].tolist() == [2, 4]
        eventually(lambda: can_update(batch.keys[1:]))
        writer.flush()
        expected = {"x": np.array([1, 9]), "y": np.array([2, 4])}
        assert_identical(learner.sample(shares, 2).data, expected)
