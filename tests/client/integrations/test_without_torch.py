"""bfloat16 needs only ml_dtypes, and a missing library names its extra."""

import io
import sys

import ml_dtypes
import numpy as np
import pytest

from replay_client import InvalidInputError
from tests.support import assert_identical, raises_naming, run_python

pytestmark = pytest.mark.layouts(1)


def test_bfloat16_keeps_its_bits_and_takes_other_floats_that_fit(actor, learner, table):
    every = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    actor.insert(table, (every, every[0]))
    actor.insert(table, (every, 1.5))
    with raises_naming(InvalidInputError, "item[1]", "bfloat16"):
        actor.insert(table, (every, 1e300))
    actor.flush()
    rows, scalars = learner.sample(table, 2, replace=False).data
    assert_identical(rows, np.stack([every, every]))
    assert sorted(scalars.tolist()) == [0, 1.5]


@pytest.mark.slow
def test_a_missing_library_names_its_extra(server, actor, table):
    actor.insert(table, ml_dtypes.bfloat16(1))
    actor.flush()
    code = """
    import sys
    sys.modules["torch"] = sys.modules["ml_dtypes"] = None  # as if they weren't installed
    from replay_client import Batch, InvalidInputError, Learner
    for call in (
        lambda: __import__("replay_client.integrations.torch"),
        Batch([], [], [], []).to_torch,
        lambda: Learner(sys.argv[1]).sample(sys.argv[2], 1),
    ):
        try:
            call()
        except (ModuleNotFoundError, InvalidInputError) as error:
            print(str(error).split()[-1])
    """
    extras = run_python(code, server.address, table).split()
    assert extras == [f"'replay-server[{name}]'" for name in ("torch", "torch", "bfloat16")]


def test_only_a_tensor_is_detached(actor, table):
    file = io.TextIOWrapper(io.BytesIO())  # which has a `detach` of its own
    with raises_naming(InvalidInputError, "TextIOWrapper"):
        actor.insert(table, file)
    assert file.read() == ""


@pytest.mark.table(jpeg=["camera"])
def test_only_a_call_with_pictures_needs_simplejpeg(actor, learner, table, monkeypatch):
    item = {"camera": np.zeros((8, 8), np.uint8), "n": 1}
    actor.insert(table, item)
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with raises_naming(InvalidInputError, "pip install 'replay-server[jpeg]'"):
        actor.insert(table, item | {"n": 2})
    actor.flush()
    with raises_naming(InvalidInputError, "pip install 'replay-server[jpeg]'"):
        learner.sample(table, 1)
    assert learner.sample(table, 30, fields=["n"]).data["n"].tolist() == [1] * 30
