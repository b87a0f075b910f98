"""What goes in comes out: structure, dtype, shape and bits."""

import collections
import itertools

import numpy as np
import pytest

from replay_client import Actor, InvalidInputError
from tests.support import PATIENCE, assert_identical, draw, map_leaves, raises_naming

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905


def random_bits(dtype, shape):
    random = np.random.default_rng(0)
    if dtype == "?":
        return random.random(shape) < 0.5
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(random.bytes(size), dtype).reshape(shape)


def round_trip(actor, learner, table, item):
    actor.insert(table, item)
    actor.flush()
    return map_leaves(lambda column: column[0], learner.sample(table, 1).data)


@pytest.mark.layouts(1, 3, "peers")
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
@pytest.mark.parametrize("method", ["sample", "batches"])
def test_nested_items_of_every_dtype_keep_their_bits(actor, learner, table, kind, method):
    rows = {
        "id": np.arange(40),
        "dtypes": [random_bits(dtype, (40, 3)) for dtype in DTYPES],
        "deep": ({"image": random_bits("u1", (40, 5, 4, 3))}, [(random_bits("f4", (40,)),)]),
    }
    for row in range(10):
        actor.insert(table, map_leaves(lambda column, row=row: column[row], rows))
    actor.insert_batch(table, map_leaves(lambda column: column[10:], rows))
    actor.flush()
    for batch in draw(learner, method, table, 1000, 2):
        ids = batch.data["id"]
        assert set(ids) == set(range(40))
        assert_identical(batch.data, map_leaves(lambda column, ids=ids: column[ids], rows))


def test_extreme_values_survive(actor, learner, table):
    item = {
        "bytes": np.array([0, 255], np.uint8),
        "beyond_float": np.int64(2**53 + 1),
        "python_int": 2**53 + 1,
        "largest": np.uint64(2**64 - 1),
        "floats": np.array([np.nan, np.inf, -np.inf, -0.0, 5e-324]),
        "python_float": 0.1,
        "python_bool": True,
    }
    assert_identical(round_trip(actor, learner, table, item), item)
    assert_identical(learner.last(table), item)


@pytest.mark.layouts(1)
@pytest.mark.parametrize(
    "item",
    [
        3,
        np.arange(3),
        (1,),
        [np.zeros(2), np.ones(3)],
        {"0": 1, "1": (2, [3])},
        {"a/b": 1, "a": {"b": 2}, "a.b": 3, "": 4, "[red]é\n": 5},
    ],
    ids=["scalar", "array", "tuple", "list", "digits as keys", "awkward keys"],
)
def test_structure_comes_back_as_it_went_in(actor, learner, table, item):
    assert_identical(round_trip(actor, learner, table, item), item)


def test_dict_keys_match_by_name(server, actor, learner, table):
    actor.insert(table, {"a": 0, "b": {"c": 10, "d": 20}})
    actor.insert(table, {"b": {"d": 21, "c": 11}, "a": 1})
    with Actor(server.address) as other:
        other.insert_batch(table, {"b": {"d": np.r_[22], "c": np.r_[12]}, "a": np.r_[2]})
    actor.flush()
    data = learner.sample(table, 3, replace=False).data
    assert_identical(data["b"], {"c": data["a"] + 10, "d": data["a"] + 20})


def read_only(array):
    array.flags.writeable = False
    return array


UNUSUAL_ARRAYS = {
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "strided": np.arange(24).reshape(4, 6)[::2, ::-3],
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "big-endian": np.arange(6, dtype=">i4"),
    "big-endian float": np.arange(6, dtype=">f8"),
    "read-only": read_only(np.arange(6)),
    "misaligned": np.frombuffer(bytes(range(17)), np.int64, offset=1),
    "0-d": np.array(2.5),
    "zero-length": np.zeros((0,), np.float32),
    "zero-width": np.zeros((2, 0), np.int16),
}


@pytest.mark.layouts(3)
@pytest.mark.parametrize("name", UNUSUAL_ARRAYS)
@pytest.mark.parametrize("comes_first", [True, False])
def test_unusual_arrays_give_what_plain_ones_give(actor, learner, table, name, comes_first):
    unusual = UNUSUAL_ARRAYS[name]
    plain = np.array(unusual.tolist(), unusual.dtype.newbyteorder("="))
    for array in (unusual, plain) if comes_first else (plain, unusual):
        actor.insert(table, {"x": array})
    actor.insert_batch(table, {"x": np.broadcast_to(unusual, (4, *unusual.shape))})
    actor.flush()
    assert_identical(learner.sample(table, 6, replace=False).data, {"x": np.stack([plain] * 6)})


def test_named_tuples_give_what_plain_ones_give(actor, learner, table):
    step = collections.namedtuple("Step", "obs reward")
    actor.insert(table, step(np.arange(3), 0.5))
    actor.insert(table, step(np.arange(3), 0.5))
    actor.flush()
    obs, reward = learner.sample(table, 2, replace=False).data
    assert_identical((obs, reward), (np.tile(np.arange(3), (2, 1)), np.full(2, 0.5)))


@pytest.mark.parametrize("width", [4, 8192], ids=["small", "compressible"])
def test_a_reused_buffer_keeps_the_value_it_had_at_each_insert(actor, learner, table, width):
    buffer = np.zeros((2, width), np.uint8)
    for value in range(0, 60, 3):
        buffer[:] = value
        actor.insert(table, buffer[0])
        buffer[0], buffer[1] = value + 1, value + 2
        actor.insert_batch(table, buffer)
    buffer[:] = 255
    actor.flush()
    data = learner.sample(table, 60, replace=False).data
    assert_identical(np.sort(data, axis=0), np.arange(60, dtype="u1").repeat(width).reshape(60, -1))


@pytest.mark.parametrize("method", ["sample", "batches"])
def test_a_batchs_arrays_are_the_callers_own(actor, learner, table, method):
    actor.insert_batch(table, [random_bits(dtype, (9, 3)) for dtype in ("u1", "f8", "?", "c16")])
    actor.flush()
    arrays = []
    for batch in draw(learner, method, table, 5, 6):
        assert (batch.keys.dtype, batch.keys.shape) == (np.int64, (5,))
        assert (batch.probabilities.dtype, batch.probabilities.shape) == (np.float64, (5,))
        assert (batch.weights.dtype, batch.weights.shape) == (np.float32, (5,))
        arrays += [*batch.data, batch.keys, batch.probabilities, batch.weights]
    assert all(array.flags.writeable and array.flags.aligned for array in arrays)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


@pytest.mark.table(capacity=3)
def test_an_item_of_20_megabytes(actor, learner, table):
    item = random_bits("u1", (20_000_000,))
    assert_identical(round_trip(actor, learner, table, item), item)


@pytest.mark.table(capacity=300)
@pytest.mark.slow
def test_a_batch_of_300_megabytes(actor, learner, table):
    rows = random_bits("u8", (125_000,)) + np.arange(300, dtype="u8")[:, None]
    actor.insert_batch(table, (np.arange(300), rows))
    actor.flush()
    ids, drawn = learner.sample(table, 300, replace=False, timeout=PATIENCE).data
    assert sorted(ids) == list(range(300))
    assert all(np.array_equal(row, rows[id_]) for id_, row in zip(ids, drawn, strict=True))


def test_a_fraction_is_never_rounded_into_an_integer_field(actor, learner, table):
    actor.insert(table, {"reward": 0})
    with raises_naming(InvalidInputError, "reward", "int64", "first"):
        actor.insert(table, {"reward": 0.5})
    actor.flush()
    assert learner.info(table).inserted == 1


def test_a_wrong_shape_is_refused_and_earlier_items_are_kept(actor, learner, table):
    actor.insert(table, {"position": np.array([1, 1])})
    actor.insert(table, {"position": np.array([2, 2])})
    with raises_naming(InvalidInputError, "position", "(2,)", "(4,)"):
        actor.insert(table, {"position": np.array([3, 3, 3, 3])})
    actor.flush()
    assert learner.info(table).size == 2
    assert sorted(learner.sample(table, 2, replace=False).data["position"][:, 0]) == [1, 2]


@pytest.mark.layouts(1)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("u1", 255),
        ("u1", np.int64(200)),
        ("i8", 2.0),
        ("i8", True),
        ("i8", np.uint64(2**63 - 1)),
        ("?", 1),
        ("f4", 2**24),
        ("f4", 0.1),
        ("f4", np.inf),
        ("f4", np.nan),
        ("f8", np.float32(0.1)),
        ("f2", np.float64(1e-30)),
    ],
)
def test_values_that_survive_are_cast(actor, learner, table, dtype, value):
    actor.insert(table, {"x": np.zeros((), dtype)})
    actor.insert(table, {"x": value})
    actor.flush()
    assert_identical(learner.last(table), {"x": np.asarray(value).astype(dtype)})


@pytest.mark.layouts(1)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("u1", 256),
        ("u1", -1),
        ("u1", np.int8(-1)),
        ("u8", np.int64(-1)),
        ("i8", np.uint64(2**63)),
        ("i8", 2.0**63),
        ("i8", np.nan),
        ("i4", np.inf),
        ("?", 2),
        ("?", 0.5),
        ("f4", 2**24 + 1),
        ("f8", 2**53 + 1),
        ("f8", 2**63 - 1),
        ("f4", 1e39),
        ("f2", np.float32(70_000)),
        ("f8", 1j),
    ],
)
def test_values_that_would_change_are_refused(actor, table, dtype, value):
    actor.insert(table, {"speed": np.zeros((), dtype)})
    with raises_naming(InvalidInputError, "speed", np.dtype(dtype).name):
        actor.insert(table, {"speed": value})
    with raises_naming(InvalidInputError, "speed", np.dtype(dtype).name):
        actor.insert_batch(table, {"speed": np.array([np.zeros_like(value), value])})
    actor.flush()
    assert actor.info(table).inserted == 1


@pytest.mark.layouts(1, 3, "peers")
def test_the_first_insert_fixes_the_schema_for_every_actor_and_shard(server, actor, table):
    actor.insert(table, {"position": np.zeros(2, np.float32)})
    for address in server.addresses:
        with Actor(address) as other:
            with raises_naming(InvalidInputError, "position", "(2,)", "(3,)"):
                other.insert(table, {"position": np.zeros(3, np.float32)})
            other.insert(table, {"position": np.zeros(2, np.float64)})
    actor.flush()
    assert actor.info(table).size == 1 + len(server.addresses)
