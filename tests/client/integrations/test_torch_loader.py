"""`ReplayDataset` in a `DataLoader`, with workers started in each way."""

import collections
import itertools
import json

import numpy as np
import pytest

from replay_client import (
    Anneal,
    InvalidInputError,
    Learner,
    Ragged,
    ReplayTimeoutError,
    Transitions,
)
from tests.support import episode, raises_naming, run_python

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader  # noqa: E402

from replay_client.integrations.torch import ReplayDataset  # noqa: E402

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2)]

# In a new interpreter, since this one has used gRPC and so can't fork.
PREAMBLE = """
import itertools, json, sys
import numpy as np, torch
from torch.utils.data import DataLoader
from replay_client import Anneal, Learner, ReplayError
from replay_client.integrations.torch import ReplayDataset
address, table, method = sys.argv[1:]
learner, beta = Learner(address, seed=1), Anneal(0, 1, 1000)
dataset = ReplayDataset(learner, table, 64, beta=beta)
options = dict(batch_size=None, num_workers=2, multiprocessing_context=method)
"""
Item = collections.namedtuple("Item", "number half wide text ones")


@pytest.fixture
def filled(actor, table):
    """The items 1 to 8, each with its number as its priority."""
    numbers = torch.arange(1, 9)
    varying = list("12345678"), Ragged(map(torch.ones, range(1, 9)))
    items = Item(numbers, numbers.bfloat16(), numbers.to(torch.uint32), *varying)
    actor.insert_batch(table, items, numbers)
    actor.flush()


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_draw_apart_share_an_anneal_and_give_usable_keys(
    server, table, learner, filled, method
):
    code = """
loader = DataLoader(dataset, **options, persistent_workers=True)
batches = list(itertools.islice(loader, 20))
learner.info(table)  # connected now, which workers that persist don't mind
batches += itertools.islice(loader, 20)
for batch in batches:
    number, half, wide, text, ones = batch.data
    assert list(map(int, text)) == ones.padded()[0].sum(dim=1).tolist() == number.tolist()
    assert (half.dtype, wide.dtype) == (torch.bfloat16, torch.uint32)
    assert half.tolist() == wide.tolist() == batch.data.number.tolist()
    assert type(batch.keys) is np.ndarray
    learner.update_priorities(table, batch.keys, 9 - number)
print(json.dumps({
    "shards": [(batch.keys % 2).tolist() for batch in batches],
    "betas": [float(b.weights.min().log() / (b.data.number.min() / b.data.number.max()).log())
              for b in batches],
    "next": beta.value,
}))
"""
    seen = json.loads(run_python(PREAMBLE + code, server.address, table, method))
    assert len(set(map(tuple, seen["shards"]))) == 40
    # A worker's own count would have reached 20, and one that started again with each pass, 10.
    assert 0.030 < max(seen["betas"]) <= seen["next"] < 0.060
    batch = learner.sample(table, 64)
    np.testing.assert_allclose(batch.probabilities, (9 - batch.data.number) / 36)


def test_workers_forked_too_late_fail_with_advice(server, table, filled):
    code = """
learner.info(table)
try:
    next(iter(DataLoader(dataset, **options)))
except ReplayError as error:
    print(error)
"""
    advice = run_python(PREAMBLE + code, server.address, table, "fork")
    assert "multiprocessing_context='spawn'" in advice


def test_without_workers_it_gives_the_learners_batches_as_tensors(actor, learner, table):
    actor.insert_episode(table, episode(0, 10, terminated=False))
    actor.flush()
    beta = Anneal(0, 1, 10)
    options = {"view": Transitions(2), "fields": iter(["obs", "next_obs"]), "replace": False}
    dataset = ReplayDataset(learner, table, 10, beta=beta, **options)
    for batch in itertools.islice(DataLoader(dataset, batch_size=None), 3):
        assert list(batch.data) == ["obs", "next_obs"]
        assert sorted(batch.data["obs"].tolist()) == list(range(10))
        assert torch.equal(batch.data["next_obs"], (batch.data["obs"] + 2).clamp(max=10))
    assert beta.value == pytest.approx(0.3)


def test_a_timeout_reaches_the_loop(learner, table):
    loader = DataLoader(ReplayDataset(learner, table, 2, timeout=0.1), batch_size=None)
    with pytest.raises(ReplayTimeoutError):
        next(iter(loader))


@pytest.mark.parametrize(
    "bad", [{"learner": "host:1"}, {"batch_size": 0}, {"prefetch": 0}, {"beta": 2}, {"fields": []}]
)
def test_bad_arguments_are_refused_before_any_worker_starts(server, table, bad):
    good = {"learner": Learner(server.address), "table": table, "batch_size": 1}
    with raises_naming(InvalidInputError, *bad):
        ReplayDataset(**good | bad)
