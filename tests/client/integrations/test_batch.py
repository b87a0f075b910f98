"""What other libraries and older programs do with a `Batch`."""

import copy
import dataclasses
import pickle

import numpy as np

from replay_client import Batch
from tests.support import assert_identical
from tests.support.released import run_released


def test_a_copy_takes_new_fields_as_lightning_needs():
    batch = Batch({"x": 1}, np.arange(1), np.ones(1), np.ones(1))
    moved = copy.copy(batch)
    moved.data = {"x": 2}
    assert (batch.data, moved.data) == ({"x": 1}, {"x": 2})
    assert len({batch, moved}) == 2


def test_a_frozen_dataclass_can_inherit_from_it():
    @dataclasses.dataclass(frozen=True)
    class Tagged(Batch):
        tag: str

    assert dataclasses.replace(Tagged(1, 2, 3, 4, "a"), tag="b") == Tagged(1, 2, 3, 4, "b")


def test_a_pickle_by_the_released_code_loads():
    script = """
        import pickle, numpy as np, replay_client
        batch = replay_client.Batch({"x": np.ones(2)}, np.arange(2), np.full(2, 0.5), np.ones(2))
        print(pickle.dumps(batch).hex())
    """
    batch = pickle.loads(bytes.fromhex(run_released(script)))
    expected = Batch({"x": np.ones(2)}, np.arange(2), np.full(2, 0.5), np.ones(2))
    assert type(batch) is Batch
    assert_identical(vars(batch), vars(expected))
