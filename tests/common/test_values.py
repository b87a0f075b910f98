"""Properties of chunks, casts and copiers."""

import math

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from replay_client import InvalidInputError
from replay_client.writing import records
from replay_common import chunks, unpacking
from replay_common.arrays import cast
from replay_common.fields import Field
from replay_common.nests import flatten, infer
from replay_common.schema import Schema
from tests.support import SEED

plain = settings(database=None, deadline=None)
REAL_DTYPES = [np.dtype(code) for code in "?bhiqBHIQefd"]
WHOLE_EDGES = [
    sign * 2**bits + by
    for bits in (0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64)
    for by in (-1, 0, 1)
    for sign in (1, -1)
]
REAL_EDGES = [
    0.5,
    0.1,
    -0.0,
    65504.0,
    65520.0,
    3.4028235e38,
    3.5e38,
    1e-50,
    math.inf,
    -math.inf,
    math.nan,
]


def edge_values(dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([*map(float, WHOLE_EDGES), *REAL_EDGES]).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([each for each in WHOLE_EDGES if low <= each <= high], dtype)


def or_refused(function, *args):
    try:
        return function(*args)
    except InvalidInputError as error:
        return str(error)


@seed(SEED)
@settings(plain, max_examples=60)
@given(
    row_bytes=st.sampled_from([2048, 7056, 40_001]),
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=5),
    noisy=st.sampled_from([0, 0.3, 1]),
    entries=st.integers(1, 40),
    shapes=st.lists(st.sampled_from([(), (4,), (3, 2)]), min_size=1, max_size=2),
    rng=st.integers(0, 999).map(np.random.default_rng),
)
@pytest.mark.slow
def test_unpacking_gives_any_rows_that_were_packed(row_bytes, lengths, noisy, entries, shapes, rng):
    rows = rng.integers(0, 256, (sum(lengths), row_bytes), np.uint8)
    rows[rng.random(len(rows)) >= noisy, 8:] = 0
    packed = chunks.pack(rows, lengths)
    chunks.check(packed, row_bytes, "field")
    assert set(np.cumsum(lengths)) <= set(np.cumsum(packed.rows))
    if noisy == 1:
        assert packed.blobs == [row.tobytes() for row in rows]
    if noisy == 0:
        assert sum(map(len, packed.blobs)) < rows.size / 10
    wanted = [rng.integers(len(rows) + 1, size=(entries, *shape)) for shape in shapes]
    if rng.random() < 0.5:  # stretches of consecutive rows, which are unpacked in place
        wanted = [(each[..., None] + np.arange(20)) % (len(rows) + 1) for each in wanted]
    numbered = np.insert(rows, 0, 0, axis=0)
    for got, numbers in zip(unpacking.unpack(packed, row_bytes, wanted), wanted, strict=True):
        assert np.array_equal(got, numbered[numbers])


@pytest.mark.parametrize("source", REAL_DTYPES, ids=str)
def test_a_cast_is_refused_just_when_it_would_lose_something(source):
    for value in edge_values(source):
        for target in REAL_DTYPES:
            with np.errstate(all="ignore"):
                forced = value.astype(target)
            if source.kind == target.kind == "f":
                survives = np.isinf(forced) == np.isinf(value)
            else:
                survives = forced.item() == value.item()  # Python compares these exactly
            result = or_refused(cast, np.array(value), target, "speed")
            if survives:
                assert (result.dtype, result.tobytes()) == (target, forced.tobytes())
            else:
                assert str(result).startswith(f"speed: expected {target.name}"), (value, target)


def assert_copier_agrees(nest, value, lead=()):
    def copied():
        nest.copier(lead)(value, row := [])
        return row

    def flattened():
        return [array.tobytes() for array in flatten(nest, value, lead)]

    assert or_refused(copied) == or_refused(flattened), repr(value)


@pytest.mark.parametrize(
    "field",
    [Field("action", dtype.name, ()) for dtype in REAL_DTYPES] + [Field("reward", "float32", ())],
    ids=lambda field: f"{field.path}-{field.dtype}",
)
def test_a_copier_takes_scalars_as_flatten_does(field):
    numpy_scalars = [value for dtype in REAL_DTYPES for value in edge_values(dtype)]
    for value in [True, False, None, "1", 1j, *WHOLE_EDGES, *REAL_EDGES, *numpy_scalars]:
        assert_copier_agrees(field, value)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_record_holds_what_flatten_gives(dtype, shape):
    parts = {"obs": (dtype, shape), "action": (dtype, shape), "reward": ("float32", shape)}
    schema = Schema({name: Field(name, *kind) for name, kind in parts.items()})
    pack, usual = records.packer(schema), [np.ones(shape, dtype)] * 2 + [np.ones(shape).tolist()]
    scalars = [value for each in REAL_DTYPES for value in edge_values(each)]
    arrays = [np.ones(size, each) for size in (2, 3, (1, 2), ()) for each in (dtype, ">f4", "i4")]

    def packed(values):
        return [rows.tobytes() for rows in records.columns(schema, [pack(1, 0.5, *values)])[1:]]

    def flattened(values):
        return [f.conform(value).tobytes() for f, value in zip(schema.fields, values, strict=True)]

    for value in [True, None, "1", *WHOLE_EDGES, *REAL_EDGES, *scalars, *arrays]:
        for place in range(3):
            values = [*usual[:place], value, *usual[place + 1 :]]
            assert or_refused(packed, values) == or_refused(flattened, values), repr(values)


arrays = hnp.arrays(st.sampled_from([">i4", "i4", "f4", "f8"]), st.sampled_from([(2,), (2, 2)]))
nests = st.recursive(
    arrays | arrays.map(np.transpose),
    lambda parts: st.tuples(parts, parts) | st.dictionaries(st.sampled_from("ab"), parts),
    max_leaves=3,
)


@seed(SEED)
@settings(plain, max_examples=100)
@given(nests, nests, st.sampled_from([(), (2,)]))
@pytest.mark.slow
def test_a_copier_takes_nests_as_flatten_does(first, second, lead):
    nest = infer(first, "obs", batched=bool(lead))
    assert_copier_agrees(nest, first, lead)
    assert_copier_agrees(nest, second, lead)
