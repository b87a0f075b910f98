"""JAX's arrays go in as they are. In a new interpreter, as JAX's threads make any fork unsafe."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import assert_identical, assert_names, run_python

pytestmark = [pytest.mark.torch, pytest.mark.layouts(2)]

PREAMBLE = """
import sys
import jax, jax.numpy as jnp, numpy as np
from replay_client import Actor, InvalidInputError, Learner, Ragged
address, table = sys.argv[1:]
actor, learner = Actor(address), Learner(address)
"""


def run(code, server, table):
    return run_python(PREAMBLE + code, server.address, table)


def test_one_array_under_two_names_stays_tied(server, table, actor):
    run("tied = jnp.arange(3)\nlearner.publish([tied, jnp.arange(3), tied])", server, table)
    first, equal, tied = actor.weights()[1]
    assert first is tied and first is not equal
    assert first.tolist() == equal.tolist() == [0, 1, 2]


def test_items_and_weights_keep_their_bits(server, table, actor, learner):
    code = """
item = {
    "grid": jnp.arange(6).reshape(2, 3).T,
    "scalar": jnp.float32(0.1),
    "half": jnp.asarray(np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)),
}
actor.insert(table, item)
actor.insert_batch(table, jax.tree.map(lambda leaf: leaf[None], item))
actor.flush()
learner.publish(item)
assert jax.device_put(learner.sample(table, 1).data)["half"].dtype == jnp.bfloat16

ragged = jax.device_put({"rows": Ragged([jnp.arange(2), [], jnp.arange(3)])})["rows"]
assert all(isinstance(each, jax.Array) for each in (ragged.values, ragged.lengths, ragged.offsets))
assert [row.tolist() for row in ragged[jnp.array([2, 1, 0])]] == [[0, 1, 2], [], [0, 1]]
assert ragged[:2].padded(fill=9)[0].tolist() == [[0, 1], [9, 9]]
assert jax.jit(lambda ragged: ragged.values.sum())(ragged) == 4
for traced in (Ragged.padded, list):
    try:
        jax.jit(traced)(ragged)
    except InvalidInputError as error:
        print(error)
"""
    padding, iterating = run(code, server, table).splitlines()
    for refusal in (padding, iterating):
        assert_names(refusal, "traced", "outside")
    item = {
        "grid": np.int32([[0, 3], [1, 4], [2, 5]]),
        "scalar": np.float32(0.1),
        "half": np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16),
    }
    both = {name: np.stack([leaf, leaf]) for name, leaf in item.items()}
    assert_identical(learner.sample(table, 2, replace=False).data, both)
    assert_identical(actor.weights()[1], item)


@pytest.mark.table(kind="prioritized", alpha=1, epsilon=0)
def test_steps_and_priorities_go_in_and_what_cannot_is_refused(server, table, learner):
    code = """
writer = actor.writer(table, num_envs=2, autoreset="next_step")
writer.reset(jnp.zeros((2, 3)))
ends = jnp.ones(2, bool)
writer.step(jnp.arange(2), jnp.ones((2, 3)), jnp.ones(2), ends, ~ends, priority=jnp.ones(2))
actor.flush()
batch = learner.sample(table, 64)
learner.update_priorities(table, batch.keys, 1 + 2 * jnp.asarray(batch.data["action"]))
for mistake in (
    lambda: learner.update_priorities(table, jnp.asarray(batch.keys), jnp.ones(64)),
    lambda: jax.jit(writer.reset)(jnp.zeros((2, 3))),
):
    try:
        mistake()
    except InvalidInputError as error:
        print(repr(str(error)))
"""
    cut_keys, traced = run(code, server, table).splitlines()
    assert_names(cut_keys, "keys", "int32", "NumPy")
    assert_names(traced, "obs", "traced")
    batch = learner.sample(table, 64)
    assert_identical(batch.data["next_obs"], np.ones((64, 3), np.float32))
    np.testing.assert_allclose(batch.probabilities, 0.25 + 0.5 * batch.data["action"])
