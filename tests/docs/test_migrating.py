"""Our side of From Reverb, in docs/migrating.md, runs as shown and names only what exists."""

import inspect
import re

import gymnasium
import numpy as np

from replay_client import Actor, Batch, Learner, Sequences, Writer
from replay_server import Server, Table
from tests.support import ROOT, python_blocks, run_blocks
from tests.support.markdown import section

PAGE = ROOT / "docs" / "migrating.md"


def test_the_examples():
    env, trained = gymnasium.make("CartPole-v1"), []
    env.reset(seed=0)
    env.action_space.seed(0)

    def train(data):
        trained.append(data)
        return data["reward"].sum(axis=1)

    blocks = python_blocks(PAGE, "Prioritized sequences, both ways")
    names = run_blocks(blocks + python_blocks(PAGE, "Plain items"), env=env, train=train)
    obs = np.concatenate([data["obs"] for data in trained])
    assert obs.shape == (10 * 32, 6, 4)
    # CartPole moves its cart by 0.02 of its speed, which ties a state to its own successor.
    np.testing.assert_allclose(obs[:, 1:, 0], obs[:, :-1, 0] + 0.02 * obs[:, :-1, 1], atol=1e-6)
    assert sorted(names["items"]["number"]) == list(range(10))


def test_the_tables_name_only_our_calls_and_options():
    rows = re.findall(r"^\|.*\|(.*)\|$", section(PAGE, "From Reverb"), re.MULTILINE)
    code = " ".join(re.findall(r"`(.*?)`", " ".join(rows)))
    owners = {"actor": Actor, "learner": Learner, "writer": Writer, "batch": Batch}
    calls = re.findall(rf"\b({'|'.join(owners)})\.(\w+)", code)
    assert len(calls) > 20
    for owner, name in calls:
        assert hasattr(owners[owner], name) or name in owners[owner].__annotations__, name

    takers = Server, Table, Writer.step, Learner.sample, Learner.leases, Sequences
    known = {name for taker in takers for name in inspect.signature(taker).parameters}
    known |= Table.model_fields.keys()
    assert {"alpha", "period"} < set(re.findall(r"(\w+)=", code)) <= known
