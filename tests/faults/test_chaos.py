"""A short run of the fault test, and proof that its audit can fail."""

import numpy as np
import pytest

from replay_client import Actor
from tests.faults.audit import Audit, audit
from tests.faults.chaos import Chaos
from tests.faults.workload import TABLES, rows
from tests.support.shards import Shards


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])  # which gives each client each transport
def test_nothing_is_lost_doubled_or_torn(tmp_path, seed):
    with Chaos(tmp_path, seed) as chaos:
        result = chaos.run(kills=3)
    assert result.passed, result
    assert chaos.tally["batches drawn"] > 0
    assert chaos.tally["admin's changes"] > 0
    assert chaos.tally["rewards written back"] > 0


def test_the_audit_finds_each_kind_of_fault():
    def episode(ids, terminated):
        return {
            "obs": rows(ids, "steps"),
            "action": -np.array(ids[:-1]),
            "reward": np.ones(len(ids) - 1),
            "terminated": [False] * (len(ids) - 2) + [terminated],
            "truncated": [False] * (len(ids) - 1),
        }

    def found(items=3, rewritten=()):
        actor.flush()
        return audit(shards.addresses, {0: {"items": items, "steps": 1, "whole": 0}}, rewritten)

    with Shards(TABLES, 1) as shards, Actor(shards.addresses) as actor:
        actor.insert_batch("items", rows([0, 1, 2], "items"))
        actor.insert_episode("steps", episode([0, 1], terminated=True))
        assert found() == Audit(confirmed=4, stored=4)
        assert found().passed
        assert found(rewritten=[0]).torn == 1
        assert found(items=4) == Audit(confirmed=5, stored=4, lost=1)
        actor.insert("items", rows(2, "items"))
        assert found() == Audit(confirmed=4, stored=5, doubled=1)
        assert not found().passed
        actor.insert("items", np.append(rows(8, "items")[:4], rows(9, "items")[4:]))
        assert found().torn == 1
        actor.insert_episode("steps", episode([256, 513], terminated=False))  # spliced
        assert found().torn == 2
        actor.insert_episode("steps", episode([768, 769], terminated=True))  # ended too soon
        assert found().torn == 3
